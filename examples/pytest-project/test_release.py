def test_release(served_model):
    served_model.validate().assert_passed()


def test_is_ready(served_model, triton_client):
    assert triton_client.is_model_ready(served_model.name)


def test_no_request_fails_under_load(served_model):
    assert [level["errors"] for level in served_model.benchmark().benchmark] == [0] * 4
