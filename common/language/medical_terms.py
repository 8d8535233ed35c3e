"""Codes and other names that public data sets use for their classes."""

# The codes of HAM10000 and the ISIC challenges, each followed by the words that a prompt uses for
# it, and by its other names.
SYNONYMS = (
    ("mel", "melanoma"),
    ("nv", "melanocytic nevus", "nevus", "naevus", "nevi", "melanocytic nevi"),
    ("bcc", "basal cell carcinoma"),
    ("ak", "actinic keratosis", "actinic keratoses"),
    ("akiec", "actinic keratosis", "actinic keratoses and intraepithelial carcinoma"),
    ("bkl", "benign keratosis", "benign keratosis-like lesions"),
    ("df", "dermatofibroma"),
    ("vasc", "vascular lesion", "vascular lesions"),
    ("scc", "squamous cell carcinoma"),
)
# Blood cells' `ig` is only read as words. As a synonym it would change a running study's images.
CODES = (*SYNONYMS, ("ig", "immature granulocyte", "immature granulocytes"))
BLOOD_CELLS = (
    *("basophil", "eosinophil", "erythroblast", "lymphocyte"),
    *("monocyte", "neutrophil", "platelet"),
)
