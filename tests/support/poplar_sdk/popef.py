"""A stand-in for the SDK's reader, for the files that the poptorch stand-in writes."""

from types import SimpleNamespace

import poptorch


class Reader:
    def parseFile(self, path):
        self._facts = poptorch.read_executable(path)[0]

    def metadata(self):
        # No order is promised.
        names = sorted(n for side in ("inputs", "outputs", "weights") for n in self._facts[side])
        anchors = [SimpleNamespace(name=name.__str__) for name in reversed(names)]
        return [SimpleNamespace(anchors=lambda: anchors)]
