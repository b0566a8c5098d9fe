"""How a served model's logits become the distribution that tokens are drawn from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Distribution:
    """The sampling settings, under the names that serving engines give them."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all tokens
    top_p: float = 1.0
    min_p: float = 0.0

    @property
    def is_cut(self) -> bool:
        """Returns whether some tokens can never be drawn."""
        return self.temperature == 0 or self.top_k > 0 or self.top_p < 1 or self.min_p > 0

    def __str__(self) -> str:
        if self.temperature == 0:
            return "greedy decoding"
        text = f"temperature {self.temperature:g}, top_k {self.top_k}, top_p {self.top_p:g}"
        return f"{text}, min_p {self.min_p:g}" if self.min_p else text
