"""Any TFDS dataset of images with one label each."""

from dataclasses import dataclass
from typing import ClassVar

from kireji.common.config import setting
from kireji.common.errors import UserError
from kireji.data.formats import tfds_store
from kireji.data.source import Splits
from kireji.data.sources.streamed import Encoded, Streamed


@dataclass(frozen=True)
class TFDS(Streamed, kind="tfds"):
    """Reads a TFDS dataset of labelled images. Without `dir` it is downloaded.

    Example:
        >>> kireji.TFDS(name="cifar10", size=(32, 32))
    """

    name: str = "tf_flowers"
    """As TFDS spells it: name[/config][:version]."""
    train_split: str = "train"
    """A split expression, such as train[:90%]."""
    valid_split: str | None = None
    """By default `validation`, or else carved from the training split."""
    test_split: str | None = None
    """By default `test`, if it exists and has labels."""
    image_key: str = "image"
    label_key: str = "label"
    manual_dir: str | None = setting(None, role="path")
    """The folder of the archives, for a dataset that TFDS may not download itself."""

    published: ClassVar = True

    @property
    def public(self) -> bool:
        """Whether the dataset is in TFDS's catalogue, since a folder may also hold one that the user has built."""
        if self.fake or not super().public:
            return super().public
        name, tfds = self.name.partition(":")[0].split("/")[0], tfds_store.tfds()
        if self.manual_dir or name not in tfds.list_builders(with_community_datasets=False):
            return False
        return tfds.builder_cls(name).__module__.startswith("tensorflow_datasets.")

    def read_splits(self) -> Splits:
        builder = tfds_store.find_or_download(self.name, self.dir, self.manual_dir)
        features, kinds = builder.info.features, tfds_store.tfds().features
        for flag, key, kind in (
            ("image_key", self.image_key, kinds.Image),
            ("label_key", self.label_key, kinds.ClassLabel),
        ):
            if not (key in features and isinstance(features[key], kind)):
                raise UserError(
                    f"--data.{flag}: {self.name} has no {kind.__name__} {key!r}. It has: {', '.join(features)}."
                )

        def split(expression: str | None, *defaults: str) -> Encoded | None:
            expression = expression or next((name for name in defaults if name in builder.info.splits), None)
            return self.from_tfds(builder, expression, self.image_key, self.label_key) if expression else None

        train, valid = split(self.train_split), split(self.valid_split, "validation", "val")
        return Splits(train, valid, split(self.test_split, "test"), tuple(features[self.label_key].names))
