"""The bodies of requests. A field that is not listed here is refused, since it might change the meaning."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError

from fastseq.io.parsing import Json

MOST_CHOICES = 64  # outputs that one request may ask for, over all its prompts
MOST_INPUTS = 2048  # texts to embed
MOST_ALTERNATIVES = 20
MOST_MESSAGES = 4096
MOST_TOOLS = 128
MOST_IMAGES = 64
SAMPLING_FIELDS = {"temperature", "top_k", "top_p", "min_p", "seed", "stop", "no_repeat_ngram_size"}
SAMPLING_FIELDS |= {"repetition_penalty", "presence_penalty", "frequency_penalty", "regex", "choices"}
JsonObject = dict[str, JsonValue]
Alternatives = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
Count = Annotated[int, Field(ge=1)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Body(Strict):
    model: str
    user: str | None = None  # which only labels a request, as the next two do
    metadata: JsonObject | None = None
    safety_identifier: str | None = None


class EmbeddingBody(Body):
    input: str | Annotated[list[str], Field(min_length=1, max_length=MOST_INPUTS)]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Count | None = None


class StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class NamedSchema(Strict):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # the schema is always enforced
    definition: JsonObject = Field(alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def enforced_schema(self) -> Json | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("response_format has a json_schema if, and only if, that is its type")
        if self.json_schema is not None:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class GenerationBody(Body):
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    response_format: ResponseFormat | None = None
    # OpenAI's API lacks the rest.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    regex: str | None = None
    choices: list[str] | None = None

    def options(self) -> Json:
        """Returns the options of `TextGenerator.complete`."""
        options = self.model_dump(include=SAMPLING_FIELDS, exclude_none=True)
        if self.seed is not None:
            options["seed"] = self.seed % 2**64  # OpenAI's may be negative
        if self.logit_bias:
            options["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        if self.response_format is not None:
            options["json_schema"] = self.response_format.enforced_schema()
        return options


class CompletionBody(GenerationBody):
    prompt: str | list[str] | list[int] | list[list[int]]
    logprobs: Alternatives | None = None
    echo: Literal[False] | None = None
    best_of: Literal[1] | None = None
    suffix: Literal[""] | None = None

    def options(self) -> Json:
        return super().options() | {"logprobs": self.logprobs}


class CalledFunction(Strict):
    name: str
    arguments: str | JsonObject
    parsed_arguments: JsonValue = Field(None, exclude=True)  # a client's own copy of the arguments


class Call(Strict):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = Field(None, exclude=True)


class InlineImage(Strict):
    url: Annotated[str, Field(pattern="^data:")]
    detail: str | None = None


class ImagePart(Strict):
    type: Literal["image_url"]
    image_url: InlineImage


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[JsonObject] | None = None
    name: str | None = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    # Clients send an earlier answer back with these fields, which are empty or repeat the content.
    parsed: JsonValue = Field(None, exclude=True)
    refusal: None = None
    audio: None = None
    function_call: None = None
    annotations: Annotated[list[JsonObject], Field(max_length=0)] | None = Field(None, exclude=True)


class Function(Strict):
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function


class FunctionName(Strict):
    name: str


class NamedTool(Strict):
    type: Literal["function"]
    function: FunctionName


class ChatBody(GenerationBody):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MOST_MESSAGES)]
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: Annotated[list[Tool], Field(max_length=MOST_TOOLS)] | None = None
    tool_choice: Literal["auto", "required", "none"] | NamedTool | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: JsonObject | None = None
    store: Literal[False] | None = None

    def inline_messages(self) -> list[Json]:
        """Returns the messages, unless one names an image that is not inside it. A client must never name a file."""
        messages = [message.model_dump(exclude_none=True) for message in self.messages]
        parts = [
            part for message in messages if isinstance(message.get("content"), list) for part in message["content"]
        ]
        images = [part for part in parts if part.get("type") != "text"]
        if len(images) > MOST_IMAGES:
            raise ValueError(f"a request may have at most {MOST_IMAGES} images")
        for part in images:
            try:
                ImagePart.model_validate(part)
            except ValidationError:
                raise ValueError(
                    "a part that is not text must be an image_url whose url holds the image, as in "
                    "data:image/png;base64,...; the server fetches no URL and reads no file"
                ) from None
        return messages

    def options(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        tools = self.model_dump(include={"tools", "tool_choice", "parallel_tool_calls"}, exclude_none=True)
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return super().options() | tools | {"logprobs": logprobs, "template_variables": self.chat_template_kwargs}
