"""Tokenises what a model's own chat template writes, and supervises the assistant's tokens in it."""

import bisect
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpucache._versions import require_transformers
from gpucache.errors import ModelError, RowError
from gpucache.recipes.chat import audit, probes
from gpucache.recipes.chat.answers import Answer, AnswerFinder
from gpucache.recipes.chat.frames import Frames
from gpucache.recipes.chat.margins import NO_MARGINS, Margins
from gpucache.recipes.chat.media_text import MediaText
from gpucache.recipes.chat.offsets import OffsetTokenizer
from gpucache.recipes.chat.options import ChatOptions
from gpucache.recipes.chat.places import PlaceFinder
from gpucache.recipes.chat.prompts import PromptEndings, shared_start
from gpucache.recipes.chat.renderer import Renderer
from gpucache.recipes.encoders.protocol import Encoder, Encoding, only_a_prompt
from gpucache.recipes.encoders.turns import ADDED_STOP_NOTE, all_but, supervised_turns, without_slots
from gpucache.recipes.processors import has_images, tokenizer_of
from gpucache.recipes.tokens import Span, Tokens
from gpucache.recipes.visions.protocol import unexpected_image
from gpucache.sources.example import Example
from gpucache.store.prompts import Prompt
from gpucache.store.settings import Settings

_TAG = re.compile(r"[<\[].*[>\]]")
_STOP_WITHIN = 3  # tokens of an answer's end, because white space may follow it


class Chat(NamedTuple):
    """A conversation as the stock call tokenises it."""

    text: str
    ids: list[int]
    offsets: list[Span]
    answers: dict[int, Span]  # the tokens of each assistant turn, by its number
    supervised: list[int]  # the numbers of turns
    missing_stops: list[int]  # the places in `ids` where the end token is to go, in order


class TemplateEncoder(Encoder):
    """`reserved` are the model's media tokens: in a user's text they stay text."""

    uses_template = True
    takes_details = True

    def __init__(
        self,
        processor: Any,
        options: ChatOptions,
        *,
        image_id: int | None = None,
        reserved: Sequence[str] = (),
        margins: Margins = NO_MARGINS,
    ) -> None:
        require_transformers("The recipe chat", ModelError)
        self.processor = processor = options.applied_to(processor)
        self.options = options
        self.stays_text = tuple(reserved)
        self._tokenizer = tokenizer = tokenizer_of(processor)
        self._takes_images = has_images(processor)
        self._image_id = image_id
        self._margins = margins
        self._bos = tokenizer.bos_token
        self._eos_id = tokenizer.eos_token_id

        self.renderer = _working_renderer(processor, options)
        self._with_offsets = OffsetTokenizer(tokenizer)
        self.media_text = MediaText(tokenizer, self.renderer, reserved)
        control_tokens = _control_tokens(tokenizer)
        self._control_ids = frozenset(control_tokens.values())
        self._frames = Frames(self.renderer, control_tokens)
        self._places = PlaceFinder(self.renderer)
        self._answers = AnswerFinder(self.renderer, self._frames)
        self._endings = PromptEndings(tokenizer, self._control_ids, reserved)
        self._role_stop = self._frames.stops_at_next_role()
        if self._eos_id is None and not self._frames.writes_last_stop:
            raise ModelError(
                "The chat template ends an answer with no token that could stop generation, and the "
                "tokenizer has no eos_token to add. Set one, or give another --chat-template."
            )

    def settings(self) -> Settings:
        if self._frames.writes_last_stop:
            return self.options.settings()
        return {**self.options.settings(), "added_stop": self._eos_id}

    def template(self) -> "TemplateEncoder":
        return self

    def encode(self, example: Example, notes: Counter[str], *, adds_stops: bool = True) -> Tokens:
        chat = self.chat(example, notes)
        return self._tokens(example, _with_stops(chat, self._eos_id) if adds_stops else chat)

    def encode_with_prompt(self, example: Example, notes: Counter[str]) -> Encoding:
        """The prompt is the stock call's, and so lacks any stops that we add to earlier answers."""
        chat = self.chat(example, notes)
        stopped = _with_stops(chat, self._eos_id)
        last = chat.supervised[-1]
        question, text = self.question(example, chat)
        answer_start = chat.answers[last][0]
        found = None
        if min(chat.missing_stops, default=len(chat.ids)) > answer_start:
            found = self._endings.find(text, chat.text, chat.ids, chat.offsets, answer_start)
        if found is None:
            ids, _ = self._tokenise_with_media(question, text, prompting=True)
            shared = shared_start(ids, stopped.ids)
            found = shared, tuple(ids[shared:])
        shared, rest = found
        slots = self._slots([*stopped.ids[:shared], *rest]) if example.images else []
        return Encoding(
            self._tokens(example, stopped), Prompt(shared, rest, slots, slice(*stopped.answers[last]))
        )

    def encode_question(self, example: Example, notes: Counter[str]) -> Encoding:
        if example.images and not self._takes_images:
            raise unexpected_image()
        text = self.renderer.render(example.turns, example.variables, prompting=True)
        ids, _ = self._tokenise_with_media(example, text, prompting=True)
        return only_a_prompt(Tokens(ids, [], self._slot_for_each_image(example, ids)))

    def question(self, example: Example, chat: Chat) -> tuple[Example, str]:
        """All that comes before the last answer that is learned, and its text with the generation prompt."""
        last = chat.supervised[-1]
        question = example._replace(turns=example.turns[:last])
        try:
            return question, self.renderer.render(question.turns, question.variables, prompting=True)
        except RowError:  # some templates prompt only after a user's turn
            return question, chat.text[: chat.offsets[chat.answers[last][0]][0]]

    def chat(self, example: Example, notes: Counter[str]) -> Chat:
        if example.images and not self._takes_images:
            raise unexpected_image()
        wanted = supervised_turns(example, self.options.train_on)
        if wanted[0] == 0:
            detail = 'the conversation opens with the assistant; give that turn "weight": 0'
            raise RowError("no prompt", detail)
        text = self.renderer.render(example.turns, example.variables)
        answers = self._find_answers(example, text, notes)
        supervised = [turn for turn in wanted if not _is_emptied(example, answers[turn], text, notes)]
        if not supervised:
            detail = "it writes no tool calls, and the row has no other answer; give another --chat-template"
            raise RowError("refused by the chat template", detail)

        ids, offsets = self._tokenise_with_media(example, text)
        spans = dict(zip(answers, token_spans(list(answers.values()), offsets), strict=True))
        missing_stops = [
            spans[turn][1]
            for turn, answer in answers.items()
            if not answer.has_stop and ids[spans[turn][1] - 1] != self._eos_id
        ]
        chat = Chat(text, ids, offsets, spans, supervised, missing_stops)
        self._audit(example, chat, notes)
        return chat

    def tokenise(self, text: str) -> tuple[list[int], list[Span]]:
        return self._with_offsets.tokenise(text, add_special_tokens=self.adds_special_tokens(text))

    def adds_special_tokens(self, text: str) -> bool:
        """As in `apply_chat_template`: processors add them unless the template did, tokenizers never."""
        return self._takes_images and not (self._bos and text.startswith(self._bos))

    def _tokens(self, example: Example, chat: Chat) -> Tokens:
        slots = self._slot_for_each_image(example, chat.ids)
        if self.options.train_on == "all":
            unsupervised = sorted(chat.answers.keys() - set(chat.supervised))
            spans = all_but([chat.answers[turn] for turn in unsupervised], len(chat.ids))
        else:
            spans = [chat.answers[turn] for turn in chat.supervised]
        return Tokens(chat.ids, without_slots(spans, slots), slots)

    def _slot_for_each_image(self, example: Example, ids: Sequence[int]) -> list[int]:
        slots = self._slots(ids)
        if self._image_id is not None and len(slots) != len(example.images):
            detail = f"the chat template wrote {len(slots)} image tokens for {len(example.images)} images"
            raise RowError("marker mismatch", f"{detail}; put images in user turns")
        return slots

    def _slots(self, ids: Sequence[int]) -> list[int]:
        if self._image_id is None:
            return []
        return [place for place, token in enumerate(ids) if token == self._image_id]

    def _tokenise_with_media(
        self, example: Example, text: str, *, prompting: bool = False
    ) -> tuple[list[int], list[Span]]:
        has_media_text = self.stays_text and self.media_text.is_in(example)
        blanked = self.media_text.blanked_out(example, text, prompting=prompting) if has_media_text else text
        if self._margins == NO_MARGINS:
            ids, offsets = self.tokenise(text)
        else:
            placeholder = re.escape(self._tokenizer.convert_ids_to_tokens(self._image_id))
            ids, offsets = self._margins.tokenise(
                text, list(re.finditer(placeholder, blanked)), self.tokenise
            )
        return self.media_text.respell(text, blanked, ids, offsets) if has_media_text else (ids, offsets)

    def _find_answers(self, example: Example, text: str, notes: Counter[str]) -> dict[int, Answer]:
        places = self._places.find(example, text)
        for number, turn in enumerate(example.turns):
            if number in places.ends or turn.role == "assistant":
                continue
            if "content" in turn.fields:
                is_lost = not self._frames.writes_result(turn.fields["content"])
            else:
                is_lost = bool(turn.text.strip())
            if is_lost:
                audit.count_lost_turn(turn, notes)
        return {answer.turn: answer for answer in self._answers.find(example, text, places)}

    def _audit(self, example: Example, chat: Chat, notes: Counter[str]) -> None:
        labelled = _labelled(chat)
        fault = audit.fault_in_labels(example.turns, labelled)
        gets_a_stop = set(chat.missing_stops)
        for turn in chat.supervised:
            start, end = chat.answers[turn]
            last_tokens = chat.ids[max(start, end - _STOP_WITHIN) : end]
            if self._control_ids.isdisjoint(last_tokens) and end not in gets_a_stop:
                fault = fault or f"the answer in turn {turn + 1} has no stop token"
        if fault:
            raise RowError("template rewrites turns", f"{fault}; give another --chat-template")

        audit.count_losses(example, labelled, notes)
        if chat.missing_stops:
            notes[ADDED_STOP_NOTE.format(self._tokenizer.eos_token)] += len(chat.missing_stops)
        if self._role_stop and len(chat.supervised) > 1:
            note = (
                f"rows where the next turn's {self._role_stop} ends an answer: generation must stop at it too"
            )
            notes[note] += 1


def token_spans(answers: Sequence[Answer], offsets: Sequence[Span]) -> list[Span]:
    """The tokens that overlap each answer, so that one merged across a turn's edge is supervised."""
    # A running maximum, because tokens that the tokenizer adds have no place in the text.
    token_ends = list(itertools.accumulate((end for _, end in offsets), max))
    spans: list[Span] = []
    previous_end = 0
    for answer in answers:
        first = max(bisect.bisect_right(token_ends, answer.start), previous_end)
        after_last = bisect.bisect_right(token_ends, answer.end)
        # Where a stop is to be added, white space that has merged with the next turn's text stays outside.
        must_cover = answer.end if answer.has_stop else answer.text_end
        while after_last < len(offsets) and 0 < offsets[after_last][0] < must_cover:
            after_last += 1
        spans.append((first, after_last))
        previous_end = after_last
    return spans


def _working_renderer(processor: Any, options: ChatOptions) -> Renderer:
    name = type(processor).__name__
    if not getattr(processor, "chat_template", None):
        raise ModelError(
            f"{name} has no chat template. Use an instruction-tuned checkpoint, or give a --chat-template."
        )
    if not getattr(tokenizer_of(processor), "is_fast", False):
        raise ModelError(f"{name} cannot map tokens to characters. Load it with use_fast=True.")
    renderer = Renderer(processor, options.template_options)
    exchange = [probes.USER, probes.ANSWER]
    if probes.ANSWER.text not in renderer.probe(exchange):
        try:
            renderer.render(exchange, {})
            fault = "it leaves the answer out"
        except RowError as error:
            fault, _, _ = error.detail.rpartition(";")
        raise ModelError(
            f"The chat template cannot write a question and its answer: {fault}. "
            "Give another --chat-template."
        )
    return renderer


def _control_tokens(tokenizer: Any) -> dict[str, int]:
    """Those that could stop generation: the special ones, and added ones that look like a tag."""
    return {
        token.content: token_id
        for token_id, token in tokenizer.added_tokens_decoder.items()
        if token.content.strip() and (token.special or _TAG.fullmatch(token.content))
    }


def _is_emptied(example: Example, answer: Answer, text: str, notes: Counter[str]) -> bool:
    """Supervising a call that the template has left out would teach the model to say nothing."""
    turn = example.turns[answer.turn]
    return bool(turn.tool_calls) and audit.count_lost_calls(turn, text[answer.start : answer.end], notes)


def _labelled(chat: Chat) -> audit.Labelled:
    answers, contexts = [], []
    previous_end = 0
    for turn in chat.supervised:
        first, after_last = chat.answers[turn]
        start = chat.offsets[first][0] if first < after_last else previous_end
        end = max((end for _, end in chat.offsets[first:after_last][-_STOP_WITHIN:]), default=start)
        contexts.append(chat.text[previous_end:start])
        answers.append(chat.text[start:end])
        previous_end = end
    return audit.Labelled(chat.supervised, answers, [*contexts, chat.text[previous_end:]])


def _with_stops(chat: Chat, eos_id: int) -> Chat:
    """Its text and its offsets stay as they were."""
    if not chat.missing_stops:
        return chat
    ids: list[int] = []
    for start, end in itertools.pairwise([0, *chat.missing_stops]):
        ids += [*chat.ids[start:end], eos_id]
    ids += chat.ids[chat.missing_stops[-1] :]

    def moved(place: int) -> int:
        return place + bisect.bisect_right(chat.missing_stops, place)

    answers = {turn: (moved(start), moved(end)) for turn, (start, end) in chat.answers.items()}
    return chat._replace(ids=ids, answers=answers, missing_stops=[])
