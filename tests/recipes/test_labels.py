"""Each kind of template and turn that can mislead, with its right labels written out."""

import json

import pytest

from gpucache import CachedDataset, DataError, GpuCachedLoader
from gpucache.recipes.chat.renderer import Renderer
from tests.support import models
from tests.support.data import build, rejections, save_picture
from tests.support.own_recipes import Plain
from tests.support.small_templates import PLAIN, TWO, WITH_TOOLS, labels, template
from tests.support.stock import stock_batch, supervised_text
from tests.support.templates import TOOLS, assistant, call, result, tokenizer_for, user

KINDS = {
    "an end token after the conversation": (
        template(otherwise="<|eot|>"),
        "<|s|>user Grass?<|e|><|s|>assistant ⟦Green.<|e|>⟧"
        "<|s|>user Snow?<|e|><|s|>assistant ⟦White.<|e|><|eot|>⟧",
    ),
    "the last turn closes differently": (
        template(
            "<|s|>{{ m.role }} {{ m.content }}{{ '<|done|>' if loop.last and m.role != 'user' else '<|e|>' }}"
        ),
        "<|s|>user Grass?<|e|><|s|>assistant ⟦Green.<|e|>⟧"
        "<|s|>user Snow?<|e|><|s|>assistant ⟦White.<|done|>⟧",
    ),
    "only the last turn thinks": (
        template(
            "<|s|>{{ m.role }} {{ '<think></think>' if loop.last and m.role != 'user' }}{{ m.content }}<|e|>",
            "<|s|>assistant <think>",
        ),
        "<|s|>user Grass?<|e|><|s|>assistant ⟦Green.<|e|>⟧"
        "<|s|>user Snow?<|e|><|s|>assistant <think>⟦</think>White.<|e|>⟧",
    ),
    "only the prompt thinks": (
        template(prompt="<|s|>assistant <think>"),
        "<|s|>user Grass?<|e|><|s|>assistant ⟦Green.<|e|>⟧<|s|>user Snow?<|e|><|s|>assistant ⟦White.<|e|>⟧",
    ),
    "the next role is the stop": (
        template("{{ '<|user|>' if m.role == 'user' else '<|bot|>' }}{{ m.content }}", "<|bot|>"),
        "<|user|>Grass?<|bot|>⟦Green.<|user|>⟧Snow?<|bot|>⟦White.</s>⟧",
    ),
    "there is no stop": (
        template("{{ m.role | upper }}:{{ m.content }}\n", "ASSISTANT:"),
        "USER:Grass?\nASSISTANT:⟦Green.\n</s>⟧USER:Snow?\nASSISTANT:⟦White.\n</s>⟧",
    ),
    "only the last answer has a stop": (
        template("{{ m.role | upper }}:{{ m.content }};", "ASSISTANT:", "{{ eos_token }}"),
        "USER:Grass?;ASSISTANT:⟦Green.;</s>⟧USER:Snow?;ASSISTANT:⟦White.;</s>⟧",
    ),
    "headers are numbered": (
        template(
            "<|s|>{{ m.role }}{{ loop.index }}:{{ m.content }}<|e|>",
            "<|s|>assistant{{ messages | length + 1 }}:",
        ),
        "<|s|>user1:Grass?<|e|><|s|>assistant2:⟦Green.<|e|>⟧<|s|>user3:Snow?<|e|><|s|>assistant4:⟦White.<|e|>⟧",
    ),
    "rounds are numbered": (
        template("{{ '[%d]' % loop.index ~ m.content ~ '=' if m.role == 'user' else m.content }}", ""),
        "[1]Grass?=⟦Green.</s>⟧[3]Snow?=⟦White.</s>⟧",
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_template_where(tmp_path, kind):
    jinja, expected = KINDS[kind]
    assert labels(tmp_path, jinja, TWO) == expected


@pytest.mark.parametrize(
    "answer", ["<thing>", "<think", "Grass?", "<|s|>assistant Grass?", "<|s|>user Grass?<|e|>no"]
)
def test_an_answer_may_repeat_the_prompt_or_begin_like_a_tag(tmp_path, answer):
    jinja = template("<|s|>{{ m.role }} {{ m.content | trim }}<|e|>", "<|s|>assistant <think>")
    exchange = f"<|s|>user Grass?<|e|><|s|>assistant ⟦{answer}<|e|>⟧"
    for padding in ("", " \n"):
        assert (
            labels(tmp_path, jinja, [user("Grass?" + padding), assistant(answer + padding)] * 2)
            == exchange * 2
        )


def test_a_system_turn_may_change_the_generation_prompt_and_be_moved(tmp_path):
    jinja = (
        "{% for m in messages[1:] %}{{ messages[0].content if m.role == 'user' and loop.revindex <= 2 }}"
        "{{ m.content }}{{ '<|bot|>' + '(quiet)' * ('hush' in messages[0].content) if m.role == 'user' "
        "else '<|e|>' }}{% endfor %}"
    )
    jinja = "{% if messages[0].role != 'system' %}{{ raise_exception('System first') }}{% endif %}" + jinja
    assert labels(tmp_path, jinja, [{"role": "system", "content": "hush "}, *TWO]) == (
        "Grass?<|bot|>(quiet)⟦Green.<|e|>⟧hush Snow?<|bot|>(quiet)⟦White.<|e|>⟧"
    )


def test_a_long_conversation_is_rendered_no_more_often_than_a_short_one(tmp_path, monkeypatch):
    tokenizer = tokenizer_for(KINDS["only the last turn thinks"][0].replace("m.content", "m.content | trim"))
    calls, render = [], Renderer.render
    monkeypatch.setattr(
        Renderer, "render", lambda *given, **named: calls.append(1) or render(*given, **named)
    )
    counts = []
    for exchanges in (2, 300):
        calls.clear()
        build(
            tmp_path,
            [{"messages": [user("q "), assistant("a ")] * exchanges}],
            str(exchanges),
            model=tokenizer,
        )
        counts.append(len(calls))
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    "flag",
    [
        {"weight": 0},
        {"loss": False},
        {"loss_weight": 0.0},
        {"train": False},
        {"training": "false"},
        {"loss_scale": 0},
    ],
    ids=str,
)
def test_an_exempt_turn_stays_in_the_prompt(tmp_path, flag):
    messages = [user("3+4?"), assistant("9", **flag), user("Again."), assistant("7", weight=1)]
    first, second = "<|s|>user 3+4?<|e|><|s|>assistant ", "<|s|>user Again.<|e|><|s|>assistant "
    assert labels(tmp_path, PLAIN, messages) == f"{first}9<|e|>{second}⟦7<|e|>⟧"
    assert labels(tmp_path, PLAIN, messages, train_on="all") == f"⟦{first}⟧9<|e|>⟦{second}7<|e|>⟧"
    assert labels(tmp_path, PLAIN, messages, ignore=list(flag)) == f"{first}⟦9<|e|>⟧{second}⟦7<|e|>⟧"


def test_answers_that_follow_one_another_or_open_the_conversation(tmp_path):
    messages = [
        assistant("Hi.", weight=0),
        user("a"),
        assistant("b", weight=0),
        assistant("c"),
        assistant("d"),
    ]
    assert labels(tmp_path, PLAIN, messages) == (
        "<|s|>assistant Hi.<|e|><|s|>user a<|e|><|s|>assistant b<|e|>"
        "<|s|>assistant ⟦c<|e|>⟧<|s|>assistant ⟦d<|e|>⟧"
    )


@pytest.mark.parametrize("recipe", ["seq2seq", Plain()], ids=["seq2seq", "own"])
def test_a_recipe_that_knows_no_exempt_turns_or_tools_rejects_them(tmp_path, recipe):
    plain = {"messages": TWO[:2]}
    rows = [plain, {**plain, "tools": TOOLS}, {"messages": [user("a"), assistant("b", weight=0), *TWO[2:]]}]
    cache = build(tmp_path, rows, recipe=recipe, max_rejected=1)
    assert [(each["row"], "--recipe chat" in each["reason"]) for each in rejections(cache)] == [
        (2, True),
        (3, True),
    ]


def test_reasoning_reaches_the_template_and_its_removal_is_counted(tmp_path, capsys):
    keeping = template(
        "<|s|>{{ m.role }} {{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}"
        "{{ m.content }}<|e|>"
    )
    stripping = PLAIN.replace("m.content", "m.content.split('</think>')[-1]")
    typed = [{"type": "thinking", "thinking": "Add."}, {"type": "text", "text": "7"}]
    for answer in (
        assistant("7", reasoning_content="Add."),
        assistant("<think>Add.</think>7"),
        assistant(typed),
    ):
        messages = [user("3+4?"), answer]
        assert labels(tmp_path, keeping, messages, quiet=False).endswith(" ⟦<think>Add.</think>7<|e|>⟧")
        assert "reasoning" not in capsys.readouterr().out.replace(str(tmp_path), "")
        assert labels(tmp_path, stripping, messages * 2, quiet=False).endswith(" ⟦7<|e|>⟧")
        assert (
            "2 turns whose reasoning the chat template removes; another --chat-template"
            in capsys.readouterr().out
        )


def test_tools_calls_and_results_keep_their_numbers_in_every_dialect(tmp_path):
    tools = [{"name": "get_weather", "limit": 7.5}]
    function = call("Oslo")["function"]
    as_text = '{"name": "get_weather", "arguments": {"city": "Oslo", "days": 3}}'
    calls = [
        assistant(None, tool_calls=[call("Oslo")]),
        assistant("", function_call=function),
        {"from": "function_call", "value": as_text},
    ]
    for calling in calls:
        messages = [user("Rain?"), calling, result({"mm": 2}), assistant("Some.")]
        for written in (tools, '[{"name": "get_weather", "limit": 7.5}]'):
            assert labels(tmp_path, WITH_TOOLS, messages, {"tools": written}) == (
                '[{"name": "get_weather", "limit": 7.5}]<|s|>user Rain?<|e|>'
                '<|s|>assistant ⟦get_weather{"city": "Oslo", "days": 3}<|e|>⟧'
                '<|s|>tool {"mm": 2}<|e|><|s|>assistant ⟦Some.<|e|>⟧'
            )


@pytest.mark.parametrize(
    "content", [["a", "b"], [], {}, 22.0, False, {"text": "hi"}, [{"type": "video"}]], ids=str
)
def test_a_result_that_is_not_text_reaches_the_template_as_it_is(tmp_path, content, capsys):
    messages = [user("?"), assistant("", tool_calls=[call("Oslo")]), result(content), assistant("So.")]
    as_json = f"<|s|>tool {json.dumps(content)}<|e|><|s|>assistant ⟦So.<|e|>⟧"
    assert labels(tmp_path, WITH_TOOLS.replace("tojson if m.content", "tojson"), messages).endswith(as_json)
    only_text = WITH_TOOLS.replace("else m.content | tojson if m.content", "")
    assert labels(tmp_path, only_text.replace("<|e|>", "{{ '' + m.content }}<|e|>"), messages).count("⟦") == 2
    labels(tmp_path, only_text, messages, quiet=False)
    assert "1 tool turn that the chat template leaves out" in capsys.readouterr().out


def test_an_image_that_the_template_leaves_out_rejects_its_row_on_the_slow_path(tmp_path):
    jinja = models.VICUNA.replace(
        "if c.type == 'image' else c.text", "* (m.role == 'user') if c.type == 'image' else c.text"
    )
    answer = assistant(
        [{"type": "text", "text": "This:"}, {"type": "image", "image": save_picture(tmp_path / "a.jpg")}]
    )
    with pytest.raises(DataError, match="put images in user turns"):
        build(
            tmp_path,
            [{"messages": [user("?"), answer]}],
            model=models.processor("onevision"),
            chat_template=jinja,
        )


def test_arguments_in_json_text_stay_so_unless_the_template_refuses_them(tmp_path, capsys):
    messages = [user("?"), assistant("", tool_calls=[{"function": {"name": "f", "arguments": '{"n": 3}'}}])]
    assert labels(tmp_path, WITH_TOOLS, messages, quiet=False).endswith(r'⟦f"{\"n\": 3}"<|e|>⟧')
    assert "1 tool call whose arguments the chat template quotes twice" in capsys.readouterr().out
    wants_objects = WITH_TOOLS.replace("arguments | tojson", "arguments.items() | list | tojson")
    assert labels(tmp_path, wants_objects, messages).endswith('⟦f[["n", 3]]<|e|>⟧')


def test_what_a_template_leaves_out_is_counted_and_no_empty_answer_is_learned(tmp_path, capsys):
    jinja = template("{% if m.role != 'tool' %}<|s|>{{ m.role }} {{ m.content }}<|e|>{% endif %}")
    messages = [user("Rain?"), assistant("", tool_calls=[call("Oslo")]), result("Some."), assistant("Some.")]
    assert labels(tmp_path, jinja, messages, {"tools": TOOLS}, quiet=False) == (
        "<|s|>user Rain?<|e|><|s|>assistant <|e|><|s|>assistant ⟦Some.<|e|>⟧"
    )
    summary = capsys.readouterr().out
    for lost in ("tool call that", "tool turn that", "row whose tools"):
        assert f"1 {lost} the chat template leaves out" in summary
    with pytest.raises(DataError, match=r"writes no tool calls.*--chat-template"):
        labels(tmp_path, jinja, messages[:2])


@pytest.mark.parametrize("family", ["llava", "llava-next", "onevision"])
def test_a_vision_model_is_given_the_stop_that_its_template_lacks(tmp_path, family, capsys):
    processor, image = models.processor(family), save_picture(tmp_path / "a.jpg")
    first = user([{"type": "image"}, {"type": "text", "text": "Grass?"}])
    rows = [{"messages": [first, *TWO[1:]], "images": [image]}]
    cache = build(tmp_path, rows, model=processor, chat_template=models.ENDLESS_VICUNA, quiet=False)
    assert "2 answers were given the stop token <|im_end|>" in capsys.readouterr().out
    (batch,) = GpuCachedLoader(cache, batch_size=1, processor=processor, device="cpu")
    assert supervised_text(processor.tokenizer, batch["labels"][0]) == " Green. <|im_end|> White. <|im_end|>"
    processor.chat_template = models.ENDLESS_VICUNA
    ours = batch["input_ids"][batch["attention_mask"] == 1]
    stock = stock_batch(processor, rows, tmp_path, multiple=None)["input_ids"][0]
    assert ours[ours != processor.tokenizer.eos_token_id].tolist() == stock.tolist()


def test_a_target_is_given_the_stop_that_its_tokenizer_lacks_and_keeps_it_when_cut(tmp_path, capsys):
    tokenizer = models.tokenizer()
    cache = build(
        tmp_path, [{"prompt": "a", "response": "xyz"}], model=tokenizer, recipe="seq2seq", quiet=False
    )
    assert "1 answer was given the stop token" in capsys.readouterr().out
    assert tokenizer.decode(CachedDataset(cache)[0]["labels"]) == "xyz<|im_end|>"
    (item,) = CachedDataset(cache, max_target_length=2)
    assert tokenizer.decode(item["labels"]) == "x<|im_end|>"
    assert tokenizer.decode(item["input_ids"]) == "a"


def test_a_tile_token_in_a_row_stays_text(tmp_path):
    processor = models.processor("smolvlm")
    (item,) = CachedDataset(build(tmp_path, [{"prompt": "?", "response": "<row_1_col_1>"}], model=processor))
    assert processor.tokenizer.convert_tokens_to_ids("<row_1_col_1>") not in item["input_ids"]
    assert "<row_1_col_1>" in supervised_text(processor.tokenizer, item["labels"])
