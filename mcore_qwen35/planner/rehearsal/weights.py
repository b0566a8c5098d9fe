"""The weights of a rehearsal. The hollow GPU's tensors have no values, so nothing is read into them."""

from types import SimpleNamespace

NO_WEIGHTS = SimpleNamespace(read_into=lambda key, box, out: None)
