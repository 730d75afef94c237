"""The quantisations that a repo of GGUF files offers."""

import glob
import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from modelfs.selection.formats import PRECISION, File
from modelfs.selection.shards import SHARD_MARK, split_shard

_QUANTISATION = re.compile(
    rf"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]+)*|MXFP4(?:_MOE)?|{PRECISION})(?![a-z0-9])",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Quantisation:
    name: str
    size: int
    include: list[str]  # patterns that choose it


def quantisations(files: list[File]) -> list[tuple[Quantisation, list[File]]]:
    """Each GGUF model, smallest first, with the vision projector that all of them share."""
    sets = defaultdict(list)
    for file in files:
        if "mmproj" not in file.stem:
            shard = split_shard(file.path)
            pattern = f"{glob.escape(shard[0])}[0-9]*{glob.escape(shard[2])}" if shard else None
            sets[pattern or file.path].append(file)
    projectors = sorted(
        (file for file in files if "mmproj" in file.stem),
        key=lambda file: (not re.search(r"(?<!b)f16", file.path.lower()), file.size, file.path),
    )[:1]
    if not sets:
        return [(Quantisation(f.path, f.size, [f.path]), [f]) for f in projectors]

    labels = {key: _QUANTISATION.findall(members[0].path)[-1:] for key, members in sets.items()}
    uses = Counter(label for found in labels.values() for label in found)
    options = []
    for key, members in sets.items():
        unique = [label for label in labels[key] if uses[label] == 1]
        name = unique[0] if unique else SHARD_MARK.sub("", members[0].path).removesuffix(".gguf")
        size = sum(file.size for file in members + projectors)
        include = [key, *(file.path for file in projectors)]
        options.append((Quantisation(name, size, include), members + projectors))
    return sorted(options, key=lambda option: (option[0].size, option[0].name))
