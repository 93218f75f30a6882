"""What would otherwise be an empty epoch, a hang, a bare error or a batch that is far too long."""

import os
import threading
import warnings

import pytest

from gpucache import GpuCachedLoader, OptionError
from gpucache.loading.reading import Reader
from tests.support import models
from tests.support.data import build, save_picture

ROW = {"prompt": "p", "response": "r"}


def test_too_few_packs_for_a_step_are_refused(tmp_path):
    cache = build(tmp_path, [ROW] * 10, recipe="chat")
    with pytest.raises(OptionError, match="drop_last=True leaves no step"):
        GpuCachedLoader(cache, batch_size=2, pack=True, max_length=512, drop_last=True)
    assert len(GpuCachedLoader(cache, batch_size=2, pack=True, max_length=64, drop_last=True)) > 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_pass_that_goes_on_in_a_fork_raises(chat_cache):
    batches = iter(GpuCachedLoader(chat_cache, batch_size=1, device="cpu"))
    next(batches)
    if (child := os.fork()) == 0:
        status = 1
        try:
            next(batches)
        except OptionError as error:
            status = 0 if "forked" in str(error) else 1
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert len(list(batches)) == 60


def test_closing_from_another_thread_ends_a_waiting_pass_with_our_error(chat_cache, monkeypatch):
    reading, may_go_on, read_from = threading.Event(), threading.Event(), Reader.read_from

    def slowly(self, position):
        reading.set()
        may_go_on.wait()
        yield from read_from(self, position)

    def close():
        reading.wait()
        threading.Timer(0.5, may_go_on.set).start()
        while not may_go_on.is_set():  # at first the pass may not quite have begun
            loader.close()

    monkeypatch.setattr(Reader, "read_from", slowly)
    loader = GpuCachedLoader(chat_cache, batch_size=1, device="cpu")
    (closer := threading.Thread(target=close)).start()
    with pytest.raises(OptionError, match="ended by"):
        list(loader)
    closer.join()


def warnings_of(loader):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(loader)
    return [str(each.message) for each in caught]


def test_a_sample_past_the_models_context_is_warned_of_once(tmp_path):
    tokenizer = models.tokenizer()
    tokenizer.model_max_length = 100
    cache = build(tmp_path, [{"prompt": "p", "response": "x" * 200}] * 3, model=tokenizer, recipe="chat")
    (warning,) = warnings_of(GpuCachedLoader(cache, batch_size=1))
    assert "the model's context is 100" in warning
    assert warnings_of(GpuCachedLoader(cache, batch_size=1, max_length=100)) == []


def test_a_large_dummy_image_is_warned_of_once(tmp_path):
    processor = models.processor(
        "llava", size={"shortest_edge": 140}, crop_size={"height": 140, "width": 140}
    )
    rows = [{**ROW, "image": save_picture(tmp_path / "a.jpg")}, *[ROW] * 60]
    cache = build(tmp_path, rows, model=processor)
    (warning,) = warnings_of(
        GpuCachedLoader(cache, batch_size=1, pack=True, max_length=160, rank=0, world_size=2)
    )
    assert "past max_length=160: a rank with no image adds a dummy" in warning


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"pack": True, "max_length": 400}])
def test_a_loop_that_takes_exactly_its_length_moves_on_as_one_that_asks_for_more(chat_cache, options):
    exact, asking = (GpuCachedLoader(chat_cache, batch_size=4, **options) for _ in range(2))
    for epoch in range(3):
        batches = iter(exact)
        taken = [next(batches).sample_ids for _ in range(len(exact))]
        assert taken == [batch.sample_ids for batch in asking]
        assert exact.epoch == epoch + 1
        assert exact.state_dict() == asking.state_dict()


def test_a_loop_with_its_own_epoch_that_was_saved_in_a_last_step_does_not_repeat_it(chat_cache):
    loader, resumed = (GpuCachedLoader(chat_cache, batch_size=4) for _ in range(2))
    states = [loader.state_dict() for _ in loader]
    resumed.load_state_dict(states[-1])
    passes = []
    for epoch in range(2):
        resumed.set_epoch(epoch)
        passes.append([batch.sample_ids for batch in resumed])
    assert passes == [[], [batch.sample_ids for batch in loader]]
