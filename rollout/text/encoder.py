"""Turning prompts and answers into token ids. This happens once: the Rollout and the trainer both work on the ids."""

from __future__ import annotations

import copy
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rollout.groups import ChatContext, Completion, Text
from rollout.text.chat_setup import ChatSetup, warn_of_unused_variables
from rollout.text.chat_template import PROBE_QUESTION, TemplateRefusal
from rollout.text.completion_text import CompletionDecoder
from rollout.text.conversation import AnswerSegment
from rollout.text.episode_format import EpisodeFormat
from rollout.text.messages import SYSTEM_ROLES, Messages, after_history, checked_messages, to_messages
from rollout.text.rows import Row, VerbatimPrompt
from rollout.text.sequence_tokenizer import SequenceTokenizer
from rollout.text.special_tokens import SpecialTokens
from rollout.text.template_text import common_prefix_length
from rollout.text.tools import function_of, merged_tools
from sharding import UserError

_NO_TEMPLATE = (
    "The prompts are chat turns, but the tokenizer has no chat template. "
    "Use plain-text rows without --prompt_format chat, or give --chat_template."
)
_NO_MESSAGES = (
    "An environment or tools need a chat template, and prompts that have not been through it. "
    "Give the prompts as messages or with --prompt_format chat, and --chat_template if the tokenizer has none."
)


class Encoder:
    """Turns prompts and answers into token ids, applying the chat template, and turns completions back into text.

    A prompt or an answer is either plain text, or a list of chat messages such as `{"role": "user", "content": "Hi"}`.
    Messages always go through the chat template, under three rules. A row that cannot meet them raises UserError.

    - The prompt is exactly what generation would be given.
    - No system text, message, tool, tool call or answer's reasoning is dropped or doubled.
    - Only the assistant's tokens are in the loss mask, and each of its turns ends with one of `stop_ids`.

    Args:
        tokenizer: A Hugging Face tokenizer. It is kept as `self.tokenizer`.
        prompt_format: What happens to a plain-text prompt. `chat` makes it a user turn, and `plain` leaves it as it is.
            `auto` makes it a user turn if the tokenizer has a chat template that the text has not been through yet.
        system_prompt: The system prompt for all prompts that have none of their own. It becomes a system turn, or goes
            before plain text with a blank line between the two.
        template_kwargs: Variables for the chat template, such as `{"enable_thinking": False}`.
        split_special_tokens: Keep text in a row that spells a special token as text. By default it becomes the token.
        context_length: The most tokens that the model takes. Of a text that is far longer, only the start is
            tokenized: such a prompt raises `DropRow`, and such an answer comes back unfinished.
        max_prompt_length: A lower limit of that kind for prompts.
        tool_format: How tools, calls and results are written: as the `template` does, or in the `text` format. `auto`
            is the template's way, except after `with_tools` and in episodes if the template cannot express them.

    Attributes:
        stop_ids: The tokenizer's EOS, and the tokens with which the chat template ends the assistant's turn.
    """

    def __init__(
        self,
        tokenizer: Any,
        prompt_format: str = "auto",
        system_prompt: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        *,
        split_special_tokens: bool = False,
        context_length: int = sys.maxsize,
        max_prompt_length: int | None = None,
        tool_format: str = "auto",
    ) -> None:
        if tool_format not in ("auto", "template", "text"):
            raise UserError(f"There is no tool format {tool_format!r}. Give auto, template or text.")
        self._tool_format = tool_format
        self.tokenizer = tokenizer
        self.prompt_format = prompt_format
        self._system_prompt = system_prompt
        self._special_tokens = SpecialTokens(tokenizer)
        self._splits_special_tokens = split_special_tokens
        text_tokenizer = self._special_tokens.tokenizer_for_escaped_text() if split_special_tokens else tokenizer
        self._ids = SequenceTokenizer(text_tokenizer, context_length, max_prompt_length)

        variables = dict(template_kwargs or {})
        warn_of_unused_variables(tokenizer, variables)
        self._tools = variables.pop("tools", None)
        self._chat = ChatSetup(tokenizer, variables, system_prompt) if tokenizer.chat_template else None
        if self._chat and tool_format == "text":
            self._chat = self._chat.with_tools_as_text()
        self._decode = CompletionDecoder(tokenizer, self._chat)
        self.stop_ids: frozenset[int] = (
            self._chat.stop_ids if self._chat else frozenset({tokenizer.eos_token_id}) - {None}
        )

        self._run_tools: list[Any] = []
        self._row_variables: dict[str, Any] = {}
        self._history: Messages = []
        self._has_choices = False
        self._has_own_system_prompt = False
        self._notes: set[str] = set()

    @property
    def gains_from_threads(self) -> bool:
        """Whether rows like those so far are encoded faster in several threads. With cached words, they are not."""
        return self._ids.gains_from_threads

    @property
    def pad_id(self) -> int:
        """The token that pads a classifier's input: the tokenizer's pad token, or else its EOS."""
        pad_id = self.tokenizer.pad_token_id
        return self.tokenizer.eos_token_id if pad_id is None else pad_id

    def for_row(self, row: Row) -> Encoder:
        """An Encoder with the system prompt, history, tools and template variables of `row`, which override this one's.

        What the user should be told about the row is added to `row.notes`.
        """
        encoder = copy.copy(self)
        encoder._notes = row.notes
        encoder._history = row.history
        encoder._has_choices = bool(row.choices)
        system_prompt = row.system
        if system_prompt:
            encoder._system_prompt = system_prompt
            encoder._has_own_system_prompt = True
        variables = row.template_variables
        encoder._tools = merged_tools(variables.pop("tools", self._tools), self._run_tools)
        encoder._row_variables = variables
        if variables and self._chat:
            encoder._chat = self._chat.with_variables(variables)
        return encoder

    def with_tools(self, schemas: Sequence[dict[str, Any]]) -> Encoder:
        """An Encoder that offers the tools with these JSON `schemas` after a row's own, and in place of a namesake."""
        encoder = copy.copy(self)
        encoder._run_tools = merged_tools(self._run_tools, list(schemas))
        encoder._tools = merged_tools(self._tools, encoder._run_tools)
        if self._chat and self._tool_format == "auto":
            encoder._chat = self._chat.with_usable_tools()
        return encoder

    def chat_context(self, prompt: Text) -> ChatContext:
        """What the chat template is given for `prompt`. Raises UserError if that is plain or has been rendered."""
        if self._chat is None or (isinstance(prompt, str) and not self._becomes_user_turn(prompt)):
            raise UserError(_NO_MESSAGES)
        return ChatContext(self._prompt_messages(prompt), list(self._tools or []), self._row_variables)

    def episode_format(self, chat: ChatContext) -> EpisodeFormat:
        """What makes the tokens of the episodes that start from `chat`, a prompt's `chat_context`."""
        setup = self._require_chat().with_variables(chat.variables)
        if self._tool_format == "auto":
            setup = setup.with_usable_tools()
        return EpisodeFormat(chat, setup, self._ids.observations, self._decode, self._users_text)

    def prompt(self, prompt: Text) -> list[int]:
        """The token ids of `prompt`, ready for the model to continue.

        Chat messages get the template's generation prompt. If the last message is the assistant's, it is left open
        instead, so that the model continues that turn.
        """
        if isinstance(prompt, str) and not self._becomes_user_turn(prompt):
            return self._ids.plain_prompt(self._plain_prompt(prompt))
        _, text = self._chat_prompt(prompt)
        return self._ids.chat_prompt(text)

    def completions(self, prompt: Text, answers: Sequence[Text]) -> tuple[list[int], list[Completion]]:
        """The token ids of a prompt, and given answers to it with their loss masks, such as a preference pair.

        Under a chat template, the prompt's ids are those that `prompt` gives. Plain text is tokenized together with
        each answer, and a token that spans the boundary goes to the answers.

        Args:
            prompt: Plain text or chat messages.
            answers: Each is plain text, or messages that start with the assistant's. If any is messages, the chat
                template is applied to all. Tool results and user turns in an answer are outside its mask.

        Returns:
            The prompt's ids, and a Completion for each answer, which includes its end token.
        """
        if isinstance(prompt, str) and self._continues_rendered(prompt, answers):
            prompt_text = self._plain_prompt(prompt)
            prompt_ids = self._ids.plain_prompt(prompt_text)
            segmented = [self._segments_after_rendered(prompt_text, answer) for answer in answers]
        elif isinstance(prompt, str) and self._is_plain(prompt, answers):
            return self._ids.plain_answers(self._plain_prompt(prompt), self._users_text(list(answers)))
        else:
            messages, prompt_text = self._chat_prompt(prompt)
            prompt_ids = self._ids.chat_prompt(prompt_text)
            checker = self._require_chat().checker
            tools = self._offered_tools()
            answers_messages = [self._users_text(checked_messages(answer, "assistant")) for answer in answers]
            segmented = [checker.answer(messages, prompt_text, answer, tools) for answer in answers_messages]
        return prompt_ids, [self._ids.chat_answer(prompt_text, segments, self.stop_ids) for segments in segmented]

    def conversation(self, messages: Messages) -> tuple[list[int], list[bool]]:
        """The token ids of a whole conversation, and for each whether the assistant wrote it.

        Args:
            messages: Those before the first assistant turn are the prompt. Every assistant turn keeps its reasoning.
        """
        messages = checked_messages(messages, "user")
        roles = [message["role"] for message in messages]
        if "assistant" not in roles[1:]:
            raise UserError("The conversation has no assistant turn to train on after its first message. Add one.")
        first_answer = roles.index("assistant", 1)
        prompt_ids, [answer] = self.completions(messages[:first_answer], [messages[first_answer:]])
        return prompt_ids + answer.ids, [False] * len(prompt_ids) + answer.mask

    def for_classifier(self, prompt: Text, answers: Sequence[Text]) -> tuple[list[int], list[Completion]]:
        """As `completions`, but with each of the `answers` to `prompt` as a reward model is given it later.

        That is the chat template's text of the finished conversation, or plain text with the EOS. An answer's mask
        has only the token at which transformers reads a classifier: the last that is not `pad_id`.
        """
        prompt_ids, completions = self.completions(prompt, answers)
        sequences = [prompt_ids + completion.ids for completion in completions]
        is_complete = all(completion.finished for completion in completions)  # if not, it is too long in any case
        if is_complete and not (self._is_plain(prompt, answers) or self._continues_rendered(prompt, answers)):
            messages, _ = self._chat_prompt(prompt)
            checker = self._require_chat().checker
            conversations = [messages + self._users_text(checked_messages(answer, "assistant")) for answer in answers]
            texts = [checker.whole(turns, self._offered_tools(), self._notes) for turns in conversations]
            sequences = [self._ids.chat_text(text) for text in texts]

        shared = common_prefix_length(prompt_ids, *(ids[:-1] for ids in sequences))
        return prompt_ids[:shared], [_with_last_token_masked_in(ids[shared:], self.pad_id) for ids in sequences]

    def document(self, text: str) -> tuple[list[int], Completion]:
        """The first token of `text`, which nothing predicts, and the rest with the EOS. It gets no chat template."""
        return self._ids.document(self._plain_prompt(text))

    def answers(self, prompt: Text, answers: Sequence[Text]) -> tuple[list[int], list[list[int]]]:
        """As `completions`, but with only the ids of each of the `answers` to `prompt`, and no masks."""
        prompt_ids, completions = self.completions(prompt, answers)
        if not all(all(completion.mask) for completion in completions):
            self._notes.add("have tool results or user turns in an answer, which only `Encoder.completions` masks")
        return prompt_ids, [completion.ids for completion in completions]

    def decode(self, ids: Sequence[int], prompt_ids: Sequence[int] = ()) -> str:
        """The text of a completion, without special tokens. Its reasoning is between `<think>` and `</think>`.

        That holds also for a model with other markup for its reasoning, such as gpt-oss.

        Args:
            ids: The completion's token ids.
            prompt_ids: Its prompt's. If the prompt ends with `<think>`, as some chat templates make it, the text starts
                with that tag, so that a reward function sees both tags.
        """
        return self._decode(ids, prompt_ids)

    def is_rendered(self, prompt: Text) -> bool:
        """Whether `prompt` is text that has already been through the chat template. Only `auto` format detects this."""
        return self.prompt_format == "auto" and self._has_template_markup(prompt)

    def _is_plain(self, prompt: Text, answers: Sequence[Text]) -> bool:
        has_plain_answers = all(isinstance(answer, str) for answer in answers)
        return isinstance(prompt, str) and not self._becomes_user_turn(prompt) and has_plain_answers

    def _continues_rendered(self, prompt: Text, answers: Sequence[Text]) -> bool:
        return self.is_rendered(prompt) or (self._is_plain(prompt, answers) and self._has_template_markup(prompt))

    def _has_template_markup(self, prompt: Text) -> bool:
        return isinstance(prompt, str) and self._chat is not None and self._chat.is_rendered(prompt)

    def _becomes_user_turn(self, text: str) -> bool:
        if isinstance(text, VerbatimPrompt):
            return False
        if self.prompt_format != "auto":
            return self.prompt_format == "chat"
        return self._chat is not None and not self.is_rendered(text)

    def _require_chat(self) -> ChatSetup:
        if self._chat is None:
            raise UserError(_NO_TEMPLATE)
        return self._chat

    def _users_text(self, value: Any) -> Any:
        """`value`, with the special tokens that it spells either escaped or noted."""
        tokens = self._special_tokens.find(value)
        if tokens and self._splits_special_tokens:
            return self._special_tokens.escape(value)
        for token in tokens:
            self._notes.add(f"spell {token!r}, which becomes that special token; --split_special_tokens keeps it text")
        return value

    def _offered_tools(self) -> list[Any] | None:
        return self._users_text(self._tools) if self._tools else None

    def _chat_prompt(self, prompt: Text) -> tuple[Messages, str]:
        """The messages of `prompt` as the template gets them, and their text."""
        chat = self._require_chat()
        messages = self._users_text(self._prompt_messages(prompt))
        return messages, chat.checker.prompt(messages, self._offered_tools(), self._notes)

    def _prompt_messages(self, prompt: Text) -> Messages:
        """The messages of `prompt`, with the system prompt and the history."""
        messages = after_history(self._history, checked_messages(prompt, "user"))
        if self._system_prompt and messages[0]["role"] not in SYSTEM_ROLES:
            messages = to_messages(self._system_prompt, "system") + messages
        elif self._has_own_system_prompt and str(self._system_prompt).strip() not in messages[0]["content"]:
            raise TemplateRefusal("the row has one system prompt in a column and another in its messages. Keep one")
        self._ids.require_room("".join(message["content"] for message in messages if message["role"] != "assistant"))
        return messages

    def _plain_prompt(self, prompt: str) -> str:
        """The text of a `prompt` that gets no chat template, because it has had it or is to have none."""
        has_markup = self._has_template_markup(prompt)
        if self._history or (self._has_choices and has_markup):
            raise UserError(
                "The rows have a history or choices, which cannot be added to a prompt that gets no chat template. "
                "Give --prompt_format chat or --chat_template, or leave them out with --add_history_and_choices false."
            )
        if self._tools and not has_markup:
            self._notes.add("have tools, which are not shown to the model, as the prompt gets no chat template")
        if not has_markup:
            prompt = self._users_text(prompt)
        if not self.is_rendered(prompt):
            return f"{self._users_text(self._system_prompt)}\n\n{prompt}" if self._system_prompt else prompt
        names = [function_of(tool).get("name") for tool in self._tools or [] if isinstance(tool, dict)]
        if not all(str(text).strip() in prompt for text in [self._system_prompt or "", *names]):
            self._notes.add("lack their system prompt or tools, as they have been through the chat template already")
        return prompt

    def _segments_after_rendered(self, prompt: str, answer: Text) -> list[AnswerSegment]:
        """The segments of an `answer` to a `prompt` that has been through the template already."""
        chat = self._require_chat()
        if isinstance(answer, str):
            text, stop = chat.split_off_stop(answer)
            text = self._users_text(text)
            if chat.stop_pattern.search(text):
                raise TemplateRefusal("the answer's text holds several turns. Give it as messages")
            has_markup = bool(self._special_tokens.find(text))
            if has_markup or not self.is_rendered(prompt) or not chat.shapes_the_answer(prompt):
                return [AnswerSegment(text + stop, True, [])]
            messages = to_messages(text, "assistant")
        else:
            messages = self._users_text(checked_messages(answer, "assistant"))
        return chat.checker.answer([PROBE_QUESTION], prompt, messages, None)  # a turn is the same after any question


def _with_last_token_masked_in(ids: list[int], pad_id: int) -> Completion:
    last = max((index for index, token in enumerate(ids) if token != pad_id), default=0)
    return Completion(ids, [index == last for index in range(len(ids))])
