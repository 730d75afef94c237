"""The loopback Hub behind TLS."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from tests.support.hub import make_certificate

from .contenders import Arena
from .models import Model
from .origin import start_origin

TRUST = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE")


@contextmanager
def over_tls(arena: Arena, model: Model) -> Iterator[Arena]:
    """An arena whose Hub has the model, and a certificate that new contenders trust."""
    with tempfile.TemporaryDirectory(dir=arena.scratch) as folder:
        certificate, key = make_certificate(Path(folder))
        with (
            start_origin((certificate, key)) as origin,
            patch.dict(os.environ, dict.fromkeys(TRUST, str(certificate))),
        ):
            origin.publish(model.repo, model.folder)
            yield replace(arena, origin=origin)
