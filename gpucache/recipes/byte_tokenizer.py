"""`--model bytes`: each byte of UTF-8 is a token, so that nothing needs a download."""

BYTES_MODEL = "bytes"
_SPECIAL = ["<pad>", "<bos>", "<eos>", "[gMASK]", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
PAD, BOS, EOS, GMASK, VISION_START, IMAGE, VISION_END = range(256, 256 + len(_SPECIAL))


class ByteTokenizer:
    """Has the parts of a transformers tokenizer that recipes use."""

    pad_token_id, bos_token_id, eos_token_id = PAD, BOS, EOS

    def get_vocab(self) -> dict[str, int]:
        tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *_SPECIAL]
        return {token: number for number, token in enumerate(tokens)}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return [*text.encode(), EOS] if add_special_tokens else list(text.encode())

    def __call__(self, text: str = "", text_target: str = "") -> dict[str, list[int]]:
        return {"input_ids": self.encode(text or text_target)}

    def build_inputs_with_special_tokens(self, prompt: list[int], answer: list[int]) -> list[int]:
        return [*prompt, GMASK, BOS, *answer, EOS]
