import pytest

from gpucache.store.manifest import read_manifest
from tests.support.data import build, contents, python, visualglm_rows

pytest.importorskip("ray")

# The tokenizer kills the first worker that meets row 50, after that chunk's images have been written.
SCRIPT = """
import os, signal, sys, gpucache, gpucache.builder.build
from tests.support.visualglm import GlmLikeTokenizer

data, out, died = sys.argv[1:]

class Deadly(GlmLikeTokenizer):
    def encode(self, text, add_special_tokens=True):
        if text == "答案 50" and not os.path.exists(died):
            open(died, "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().encode(text, add_special_tokens)

gpucache.builder.read.chunker._ROWS = 16, 16
gpucache.sources.line_source._PIECE_BYTES = 500, 500
gpucache.builder.feed.bundled = None  # so only the workers can read
gpucache.build_cache(data, out=out, model=Deadly(), ray_address="local", workers=2)
"""


@pytest.mark.slow
def test_ray_gives_the_samples_of_a_local_build_despite_a_killed_worker(tmp_path):
    from tests.support.visualglm import GlmLikeTokenizer

    rows = visualglm_rows(tmp_path, 80)
    local = build(tmp_path, rows + rows[:9], model=GlmLikeTokenizer())
    python("-c", SCRIPT, tmp_path / "train.jsonl", tmp_path / "ray", tmp_path / "died")
    assert (tmp_path / "died").exists()
    assert contents(tmp_path / "ray") == contents(local)
    assert (
        len(list((tmp_path / "ray").glob("images-*.lmdb")))
        == len(read_manifest(tmp_path / "ray").image_shards)
        == 5
    )
