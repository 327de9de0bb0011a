"""Speak to S3 through obstore, which is imported only once a bucket is used."""
