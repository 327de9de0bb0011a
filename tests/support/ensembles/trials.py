"""Validate many deployments on one running Triton, since starting one takes longer than a run."""

from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import tritonproof
from tests.support.ensembles import correct
from tests.support.ensembles.faults import SCRIPT_FAULTS
from tests.support.models import Workshop
from tritonproof.serving.launchers import launcher_for
from tritonproof.serving.managed import ManagedServer
from tritonproof.spec import ServerSpec


@dataclass(frozen=True)
class SharedTriton:
    """A server that loads each deployment when it is first validated."""

    workshop: Workshop
    root: Path
    server: ManagedServer

    def validate(self, name, **options):
        self.server.load(name)
        url = f"grpc://127.0.0.1:{self.server.ports.grpc}"
        return tritonproof.validate(name, url=url, repository=self.root, **options)

    def validate_ensemble(self, name, **options):
        ensemble, reference = correct.build(self.workshop, name)
        ensemble.write(self.root)
        return self.validate(name, reference=reference, **options)

    def validate_fault(self, name, **options):
        """Return the report on a fault of the table, and the name of the step that holds it."""
        fault = SCRIPT_FAULTS[name]
        ensemble, reference = correct.build(self.workshop, fault.ensemble)
        suffix = f"_{list(SCRIPT_FAULTS).index(name)}"
        ensemble = fault.planted(ensemble, suffix)
        ensemble.write(self.root)
        return self.validate(ensemble.name, reference=reference, **options), fault.step + suffix


@contextmanager
def shared_triton(workshop, root):
    root.mkdir(parents=True, exist_ok=True)
    # The configs are whole. To complete one, Triton would start its script a second time.
    spec = ServerSpec(arguments=("--disable-auto-complete-config",), unrestricted=True)
    with ManagedServer.start(launcher_for(spec), root, spec) as server:
        yield SharedTriton(workshop, root, server)
