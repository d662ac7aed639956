"""What one request may hold. Input past a limit is refused, never cut."""

MAX_PROMPT_TOKENS = 32_768  # the default of max_tokens
MAX_REQUEST_TOKENS = 1_000_000
MAX_QUESTIONS = 1_024
MAX_DEPTH = 100
MAX_VALUES = 600_000  # keys and members of JSON arrays and objects
MAX_CHARACTERS = 8_000_000
MAX_FIT_CHARACTERS = 16_000_000  # of its numbers, apart from the above; 255 options on the widest model fit

MAX_IMAGES = 64
MAX_IMAGE_PIXELS = 210_000_000  # as stored; a 200-megapixel phone photo fits
MAX_IMAGE_BYTES = 1 << 30
MAX_ASPECT_RATIO = 200
MAX_VIDEOS = 16
MAX_VIDEO_TOKENS = 16_384  # over all the videos of a request
MAX_VIDEO_FRAMES = 500_000
MAX_FRAME_PIXELS = 8_192 * 4_320
VIDEO_PIXELS_A_PIXEL = 100  # in a budget of pixels; a video has far more, and they decode faster
MAX_DECODED_PIXELS = 100_000_000_000  # over the frames that must be decoded to reach one video's sampled ones
