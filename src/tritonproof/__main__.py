from tritonproof.cli.main import main

main()
