"""Images and video, from what a caller passes to the patches that the vision tower reads."""

from d3_decide.media.images import count_pages, open_images
from d3_decide.media.picture import Medium, Picture
from d3_decide.media.videos import open_videos

__all__ = ["Medium", "Picture", "count_pages", "open_images", "open_videos"]
