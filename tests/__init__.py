import os

# A timeout of decades, as set for some mirrors, overflows in httpcore2 2.19. The daemon sets its
# own; this is for the tests' clients, and comes before any of them is imported.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"
