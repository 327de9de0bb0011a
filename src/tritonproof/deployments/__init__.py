"""The kinds of server that a model can be on. To add one, write its module and list it here."""

from tritonproof.core.deployment import Deployment
from tritonproof.deployments.kserve import KServeDeployment
from tritonproof.deployments.openai import OpenAiDeployment
from tritonproof.deployments.served import ServerDeployment
from tritonproof.deployments.triton import TritonDeployment
from tritonproof.serving.server import Server

# The first that suits a server speaks to it.
DEPLOYMENTS: tuple[type[ServerDeployment], ...] = (
    OpenAiDeployment,
    KServeDeployment,
    TritonDeployment,
)


def deployment_on(server: Server, name: str, version: int | None) -> Deployment:
    """Return one model of a server. With no `version`, the server chooses."""
    kind = next(each for each in DEPLOYMENTS if each.suits(server))
    return kind(server, name, version)
