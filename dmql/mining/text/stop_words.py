"""Lists the English function words, which would otherwise lead every list of frequent terms."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmql.common.array_types import Flags
from dmql.common.arrays import to_numpy, to_string_array

_STOP_WORDS = """
a an the this that these those some any each every all both such other another same own
i me my we us our you your he him his she her it its they them their who whom whose which what
am is are was were be been being do does did have has had will would shall should can could may might must
i'm i've i'd i'll we're we've you're you've you'll he's she's it's they're that's there's
no not isn't aren't wasn't weren't don't doesn't didn't haven't hasn't won't wouldn't can't couldn't
and or but nor so if then than because while as when where why how there here
about after against at before between by down during for from in into of off on onto out over through to under up
with within without also just only too very more most
""".split()


def find_stop_words(terms: pa.Array) -> Flags:
    return to_numpy(pc.is_in(terms.cast(pa.string()), to_string_array(_STOP_WORDS)).cast(pa.int8())).astype(np.bool_)
