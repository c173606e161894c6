"""The settings of `dali-pipes train multilingual`."""

from typing import ClassVar, Literal

from pydantic import Field

from dali_pipes.trainers.image_text.settings import CaptionSettings


class MultilingualSettings(CaptionSettings):
    """A fusion encoder, trained on captions of one image in two languages."""

    trainer: ClassVar[str] = "multilingual"

    text_encoder: str = Field(
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        description="A multilingual transformers model of BERT's kind, or a folder with one.",
    )
    fusion_layers: int = Field(
        2, ge=1, description="Its top layers, which see the image and train."
    )
    image_tokens: int = Field(4, ge=1, description="Tokens that an image becomes.")
    encoder_rate: float = Field(0.1, gt=0, description="Those layers' share of the learning rate.")
    pairs: Literal["all", "strict", "weak"] = Field(
        "all", description="Strict pairs translate each other; weak ones only share the image."
    )
    strict_share: float = Field(
        0.5, gt=0, lt=1, description="How often an image that has both kinds gives a strict pair."
    )
    positives: int = Field(1, ge=1, description="Captions in other languages, for each anchor.")
    negatives: int = Field(7, ge=1, description="Other images' captions, for each positive.")
    kl_weight: float = Field(1.0, ge=0, description="Of the KL term on weak pairs.")
    text_weight: float = Field(1.0, ge=0, description="Of the text-only term.")
    text_pairs: Literal["strict", "weak", "all"] = Field(
        "strict", description="The pairs that have the text-only term."
    )
    temperature: float | None = Field(
        None, gt=0, description="Score by cosine / temperature. By default, by distance."
    )
    dropout: float = Field(0.1, ge=0, lt=1, description="Of the image encoder's features.")
    epochs: int = Field(10, ge=1, description="Passes over the images, with one anchor each.")
