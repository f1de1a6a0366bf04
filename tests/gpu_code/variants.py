import os

from tests.gpu.variants import ALL, CODED, MAIN, MUON, OTHERS

# Triton takes up to a second for each variant and target, which is too slow for every run.
CHECKED = ALL + CODED if os.environ.get("FDA_ALL_VARIANTS") == "1" else [*MAIN, *OTHERS, CODED[0], *CODED[2:]]
CHECKED += MUON
