import threading
from collections import Counter

import numpy as np
import pytest

from tests.support.publishing import publish
from tests.support.stock import stock_triton, wait_until
from tritonproof import TritonproofError
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.upkeep import roll_back
from tritonproof.serving.access import POLLING
from tritonproof.triton.client import Request
from tritonproof.triton.wire import pack, unpack

CHANGES = 8


@pytest.mark.slow
def test_polling_triton_serves_every_request_through_publishes_and_rollbacks(root):
    publish(root, varying_signature=False)
    folder, answers, problems, done = ModelFolder(root, "adder"), [], Counter(), threading.Event()
    request = Request("adder", "", "", (pack("x", np.full((1, 1), 100, np.float32)),))

    def ask(client):
        while not done.wait(0.002):
            try:
                response = client.infer(request)
                answers.append((int(response.version), unpack(response.outputs[0]).item()))
            except TritonproofError as error:
                problems[str(error)] += 1

    with stock_triton(root, *POLLING) as server:
        asker = threading.Thread(target=ask, args=[server.client])
        asker.start()
        try:
            for change in range(CHANGES):
                if change % 2:
                    roll_back(folder, None, 30, False)
                else:
                    publish(root, varying_signature=False)
                wait_until(lambda: answers and answers[-1][0] == folder.current_version())
        finally:
            done.set()
            asker.join()
    print(f"{len(answers)} requests through {CHANGES} changes")
    assert not problems
    assert all(value == 100 + version for version, value in answers)
