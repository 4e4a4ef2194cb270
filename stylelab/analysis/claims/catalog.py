"""The definition of every claim of the two papers, which `stylelab reproduce` and the notebooks share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from stylelab.analysis.claims import paper_tables
from stylelab.errors import SettingError

MIN_RELATIVE_EFFECT = 0.05
# CLIP's cosines vary little: DiffuseST's Table 1 counts 0.60 against 0.59 as a result.
MIN_SIMILARITY_EFFECT = 0.01

# The metrics that are not roles of a `Scorer`.
PATCHINESS, HIGH_FREQUENCY_FRACTION = "patchiness", "high_frequency_fraction"
TEXT_SIMILARITY, TEXT_SIMILARITY_GAIN = "text_similarity", "text_similarity_gain"
# The sets of (content, style) pairs.
PAIRS, GRID, ANIMALS, PORTRAITS, TRANSLATIONS = "pairs", "grid", "animals", "portraits", "translations"


class Condition(NamedTuple):
    """One of the two configurations that a claim compares.

    Attributes:
        label: Its name in evidence and figures.
        overrides: Keyword arguments of `stylize`. With style_side "encoder", all of that side's layers are used.
        text: The text that TEXT_SIMILARITY and TEXT_SIMILARITY_GAIN compare a result with.
        result_paths: Another tool's result for each (content, style) pair, which replaces `overrides`.
    """

    label: str
    overrides: Mapping[str, Any]
    text: str = ""
    result_paths: Mapping[tuple[str, str], Path] | None = None


class ClaimDefinition(NamedTuple):
    """A paper's claim that `metric` is higher under the first of `conditions` than under the second.

    Attributes:
        name: Identifies the claim to `Lab.reproduce_claim` and to `stylelab reproduce --claims`.
        notebook: The number that starts the notebook's file name.
        source: The paper, and its figure, table or section.
        statement: It identifies a saved claim, so a change of its wording needs an entry in RELEASED_STATEMENTS.
        metric: A role of `Scorer`, or one of this module's metrics; empty if stylizing images cannot decide the claim.
        conditions: The higher and the lower condition; empty if `metric` is.
        pair_set: The name of the set of pairs.
        skip_reason: If `metric` is empty, what the claim needs.
        caveat: How the claim goes beyond the paper's text, if it does.
    """

    name: str
    notebook: str
    source: str
    statement: str
    metric: str = ""
    conditions: tuple[Condition, ...] = ()
    pair_set: str = PAIRS
    skip_reason: str = ""
    caveat: str = ""

    @property
    def smallest_effect(self) -> float:
        """The smallest relative difference that counts as an effect."""
        is_similarity = self.metric in ("style_similarity", TEXT_SIMILARITY, TEXT_SIMILARITY_GAIN)
        return MIN_SIMILARITY_EFFECT if is_similarity else MIN_RELATIVE_EFFECT


DEFAULT = Condition("DiffuseST", {})
ALPHA_0, ALPHA_08, ALPHA_1 = (Condition(f"alpha {alpha}", {"alpha": alpha}) for alpha in (0, 0.8, 1))
LATENT_ADAIN = Condition("latent AdaIN", {"method": "adain"})
STYLEID = Condition("StyleID", {"method": "styleid"})
NO_STYLE_INJECTION = Condition("no style injection", {"style_injection": False})
KEYS_AND_VALUES, QUERIES_AND_KEYS = Condition("k, v", {"content_elements": ("key", "value")}), Condition("q, k", {})
SMILING = Condition('prompt "smiling"', {"prompt": "smiling"}, "a smiling person")
NO_PROMPT = Condition("no prompt", {})
VGG, RESNET, RESNET_ADAIN, RESNET_MIXSTYLE = (
    Condition(variant, {"model": f"dual-cldm-{variant}"})
    for variant in ("vgg", "resnet", "resnet-adain", "resnet-mixstyle")
)


def define_table_1_claims(other: Condition) -> list[ClaimDefinition]:
    """Return Table 1's style claim and content claim for DiffuseST against the method `other`.

    The content claim is reversed for a method to which the paper's table gives a lower LPIPS.
    """
    quoted_lpips = paper_tables.DIFFUSEST_TABLE_1["LPIPS"]
    is_reversed = other.label in quoted_lpips and quoted_lpips[other.label] < quoted_lpips["DiffuseST"]
    suffix = "-".join(other.label.lower().split())
    caveat = "" if other.label in quoted_lpips else f"The paper's table has no method named {other.label}."
    return [
        ClaimDefinition(
            f"table-1-style-{suffix}",
            "07",
            "DiffuseST Table 1",
            f"DiffuseST is more similar to the style than {other.label}",
            "style_similarity",
            (DEFAULT, other),
            GRID,
            caveat=caveat,
        ),
        ClaimDefinition(
            f"table-1-content-{suffix}",
            "07",
            "DiffuseST Table 1",
            f"DiffuseST keeps {'less' if is_reversed else 'more'} content than {other.label}",
            "content_distance",
            (DEFAULT, other) if is_reversed else (other, DEFAULT),
            GRID,
            caveat=caveat,
        ),
    ]


def _define_dual_scale(setting: str, scale: float) -> Condition:
    return Condition(f"{setting.replace('_', ' ')} {scale}", {"method": "dual-cldm", setting: scale})


def _define_style_first(alpha: float) -> Condition:
    return Condition(f"style first, alpha {alpha}", {"order": "style-first", "alpha": alpha})


ADAIN_CONTROL_CAVEAT = "The paper shows examples without a control; latent AdaIN is stylelab's choice."
SCALE_CAVEAT = "The report's figures vary this scale, but its text compares no two values."
USER_STUDY_CLAIM = ClaimDefinition(
    "user-study",
    "08",
    "DiffuseST Table 2",
    "People prefer it to the other methods, in style and overall",
    skip_reason="needs participants' votes; pass --votes to stylelab reproduce",
)
BAPPS_CLAIM = ClaimDefinition(
    "bapps",
    "11",
    "Dual-cLDM Table 1",
    "A ResNet's distance agrees with people more often than VGG's",
    skip_reason="needs BAPPS; pass --bapps to stylelab reproduce",
    caveat="Section 5.5 says that ResNet generally outperforms VGG; in its table, ResNet leads in 2 of 6 subsets.",
)
CATALOG = (
    ClaimDefinition(
        "editing",
        "02",
        "DiffuseST Fig. 7",
        "A prompt edits the subject",
        TEXT_SIMILARITY,
        (Condition('prompt "fox"', {"prompt": "fox"}, "a fox"), NO_PROMPT._replace(text="a fox")),
        ANIMALS,
    ),
    ClaimDefinition(
        "translation",
        "02",
        "DiffuseST Fig. 14",
        "A photo as the style translates one subject into another",
        "style_similarity",
        (DEFAULT, LATENT_ADAIN),
        TRANSLATIONS,
        caveat=ADAIN_CONTROL_CAVEAT,
    ),
    ClaimDefinition(
        "editing-expression",
        "02",
        "DiffuseST Fig. 16",
        "A prompt makes a face smile",
        TEXT_SIMILARITY,
        (SMILING, NO_PROMPT._replace(text=SMILING.text)),
        PORTRAITS,
    ),
    ClaimDefinition(
        "editing-layout",
        "02",
        "DiffuseST Fig. 16",
        "An edit that changes the layout has less effect than a smile",
        TEXT_SIMILARITY_GAIN,
        (SMILING, Condition('prompt "open mouth"', {"prompt": "open mouth"}, "a person with an open mouth")),
        PORTRAITS,
    ),
    ClaimDefinition(
        "alpha-style",
        "03",
        "DiffuseST Fig. 4",
        "Alpha 0.8 is closer to the style than alpha 0",
        "style_loss",
        (ALPHA_0, ALPHA_08),
    ),
    ClaimDefinition(
        "alpha-content",
        "03",
        "DiffuseST Fig. 4",
        "Alpha 0.8 keeps less content than alpha 0",
        "content_distance",
        (ALPHA_08, ALPHA_0),
    ),
    ClaimDefinition(
        "alpha-against-adain",
        "03",
        "DiffuseST Fig. 8",
        "At alpha 1, DiffuseST is closer to the style than AdaIN (in the autoencoder's features)",
        "style_similarity",
        (ALPHA_1, LATENT_ADAIN),
        caveat="The paper's AdaIN has a VGG-19 encoder and a trained decoder, where this one has the model's VAE.",
    ),
    ClaimDefinition(
        "order-content",
        "03",
        "DiffuseST Fig. 9",
        "Injecting the style first keeps less content",
        "content_distance",
        (_define_style_first(0.2), DEFAULT),
    ),
    ClaimDefinition(
        "order-style",
        "03",
        "DiffuseST Fig. 9",
        "Injecting the style first is further from the style",
        "style_loss",
        (_define_style_first(0.8), DEFAULT),
    ),
    ClaimDefinition(
        "content-injection",
        "04",
        "DiffuseST Fig. 5",
        "Content injection keeps the content",
        "content_distance",
        (Condition("no injection", {"content_injection": False, "style_injection": False}), NO_STYLE_INJECTION),
    ),
    ClaimDefinition(
        "style-injection",
        "04",
        "DiffuseST Fig. 5",
        "Style injection brings the result closer to the style",
        "style_loss",
        (NO_STYLE_INJECTION, DEFAULT),
    ),
    ClaimDefinition(
        "text-condition",
        "04",
        "DiffuseST Fig. 5",
        "The text condition brings the result closer to the style",
        "style_loss",
        (Condition("no text condition", {"text_condition": False}), DEFAULT),
    ),
    ClaimDefinition(
        "elements-style",
        "04",
        "DiffuseST Table 4",
        "Replacing k, v has a higher style loss than q, k",
        "style_loss",
        (KEYS_AND_VALUES, QUERIES_AND_KEYS),
    ),
    ClaimDefinition(
        "elements-content",
        "04",
        "DiffuseST Table 4",
        "Replacing k, v has a lower content loss than q, k",
        "content_loss",
        (QUERIES_AND_KEYS, KEYS_AND_VALUES),
    ),
    ClaimDefinition(
        "color-drift",
        "04",
        "DiffuseST Fig. 15",
        "Colors drift: results are further from the style's colors than plain AdaIN's are",
        "colour_distance",
        (DEFAULT, LATENT_ADAIN),
        caveat=ADAIN_CONTROL_CAVEAT,
    ),
    ClaimDefinition(
        "residual-frequencies",
        "05",
        "DiffuseST Fig. 6",
        "Removing residual injection lowers the high-frequency fraction",
        HIGH_FREQUENCY_FRACTION,
        (
            Condition("both injections", {"alpha": 0.2}),
            Condition("no residual injection", {"alpha": 0.2, "residual_layers": ()}),
        ),
    ),
    ClaimDefinition(
        "attention-injection",
        "05",
        "DiffuseST Fig. 6",
        "Removing attention injection loses content",
        "content_distance",
        (Condition("no attention injection", {"content_layers": ()}), DEFAULT),
    ),
    ClaimDefinition(
        "attention-layers",
        "06",
        "DiffuseST Fig. 10",
        "Attention injection in layers 4-11 keeps more content than in 4-5",
        "content_distance",
        (Condition("attention layers 4-5", {"content_layers": range(4, 6)}), DEFAULT),
    ),
    ClaimDefinition(
        "residual-layers",
        "06",
        "DiffuseST Fig. 10",
        "Residual injection in layers 3-8 keeps more content than in 9-11",
        "content_distance",
        (Condition("residual layers 9-11", {"residual_layers": range(9, 12)}), DEFAULT),
        caveat='The caption calls the lower layers "more crucial for high-quality synthesis", and names no metric.',
    ),
    ClaimDefinition(
        "encoder-layers",
        "06",
        "DiffuseST Fig. 11",
        "At alpha 1, the encoder's layers carry less style than the decoder's",
        "style_loss",
        (Condition("encoder, alpha 1", {"alpha": 1, "style_side": "encoder"}), ALPHA_1),
    ),
    ClaimDefinition(
        "style-layers",
        "06",
        "DiffuseST Fig. 12",
        "Without layers 9-11, colors are further from the style's",
        "colour_distance",
        (Condition("style layers 4-8", {"style_layers": range(4, 9)}), DEFAULT),
    ),
    *define_table_1_claims(STYLEID),
    *define_table_1_claims(LATENT_ADAIN),
    ClaimDefinition(
        "table-1-baselines",
        "07",
        "DiffuseST Table 1",
        "It is first in CLIP score and second in LPIPS among the paper's eight methods",
        skip_reason="needs the other methods' results; pass --results to stylelab reproduce",
    ),
    ClaimDefinition(
        "run-time",
        "07",
        "DiffuseST Table 3",
        "It is faster than InST and DiffuseIT",
        skip_reason="needs InST and DiffuseIT",
    ),
    USER_STUDY_CLAIM,
    ClaimDefinition(
        "style-scale",
        "11",
        "Dual-cLDM Figs. 2-6",
        "Style scale 3 is closer to the style than 0.15",
        "style_loss",
        (_define_dual_scale("style_scale", 0.15), _define_dual_scale("style_scale", 3)),
        caveat=SCALE_CAVEAT,
    ),
    ClaimDefinition(
        "content-scale",
        "11",
        "Dual-cLDM Figs. 2-6",
        "Content scale 2 keeps more content than 0.5",
        "content_distance",
        (_define_dual_scale("content_scale", 0.5), _define_dual_scale("content_scale", 2)),
        caveat=SCALE_CAVEAT,
    ),
    ClaimDefinition(
        "over-stylization",
        "11",
        "Dual-cLDM 5.6",
        "resnet-adain shows more over-stylization than resnet",
        "content_loss",
        (RESNET_ADAIN, RESNET),
    ),
    ClaimDefinition(
        "content-distortion",
        "11",
        "Dual-cLDM 5.6",
        "resnet shows more content distortion than vgg",
        "content_distance",
        (RESNET, VGG),
    ),
    ClaimDefinition(
        "under-stylization",
        "11",
        "Dual-cLDM 5.6",
        "vgg shows more under-stylization than resnet",
        "style_loss",
        (VGG, RESNET),
    ),
    ClaimDefinition(
        "inconsistent-style",
        "11",
        "Dual-cLDM 5.6",
        "resnet-mixstyle shows more inconsistent style than resnet",
        PATCHINESS,
        (RESNET_MIXSTYLE, RESNET),
    ),
    BAPPS_CLAIM,
)
MEASURED_CLAIM_COUNT = sum(not definition.skip_reason for definition in CATALOG)
# The wording of release 0.1.0, which its saved claims contain, by the current one.
RELEASED_STATEMENTS = {
    "Colors drift: results are further from the style's colors than plain AdaIN's are": (
        "Colours drift: results are further from the style's colours than plain AdaIN's are"
    ),
    "Removing residual injection lowers the high-frequency fraction": (
        "Removing residual injection lowers the high-frequency share"
    ),
    "Without layers 9-11, colors are further from the style's": (
        "Without layers 9-11, colours are further from the style's"
    ),
    "resnet-adain shows more over-stylization than resnet": "resnet-adain shows more over-stylisation than resnet",
    "vgg shows more under-stylization than resnet": "vgg shows more under-stylisation than resnet",
}


def get_definition(name: str) -> ClaimDefinition:
    """Return the claim `name` of the catalog, or raise SettingError if there is none."""
    definitions = {definition.name: definition for definition in CATALOG}
    if name not in definitions:
        raise SettingError(f"unknown claim {name!r}; expected one of {', '.join(definitions)}")
    return definitions[name]
