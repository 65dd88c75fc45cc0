"""A bar chart of a frame's time by stage."""

from PIL import Image, ImageDraw, ImageFont

from ..previews import BACKGROUND_COLOR, TEXT_COLOR
from .profiler import PRE_POST_PROCESSING_STAGE, Profile

LABEL_WIDTH, MAX_BAR_WIDTH, VALUE_WIDTH, ROW_HEIGHT, MARGIN = 190, 520, 170, 32, 16
NETWORK_COLOR, PRE_POST_PROCESSING_COLOR = (86, 160, 220), (230, 160, 70)


def draw_chart(profile: Profile) -> Image.Image:
    stages_ms, font = profile.stages_ms, ImageFont.load_default(16)
    frame_shape = "x".join(map(str, profile.frame_shape[:4]))
    titles = [profile.engine, f"One {frame_shape} frame; layers timed by {profile.network.profiler}"]
    width = max(LABEL_WIDTH + MAX_BAR_WIDTH + VALUE_WIDTH, *(round(font.getlength(title)) for title in titles))
    height = (len(titles) + len(stages_ms)) * ROW_HEIGHT
    chart = Image.new("RGB", (width + 2 * MARGIN, height + 2 * MARGIN), BACKGROUND_COLOR)
    draw = ImageDraw.Draw(chart)
    row_centers = iter(range(MARGIN + ROW_HEIGHT // 2, chart.height, ROW_HEIGHT))
    for title, y in zip(titles, row_centers, strict=False):
        draw.text((MARGIN, y), title, TEXT_COLOR, font, "lm")
    for (stage, milliseconds), y in zip(stages_ms.items(), row_centers, strict=False):
        left = MARGIN + LABEL_WIDTH
        right = left + MAX_BAR_WIDTH * milliseconds / max(stages_ms.values())
        draw.text((MARGIN, y), stage, TEXT_COLOR, font, "lm")
        color = PRE_POST_PROCESSING_COLOR if stage == PRE_POST_PROCESSING_STAGE else NETWORK_COLOR
        draw.rectangle((left, y - 10, right, y + 10), color)
        value = f"{milliseconds:.3f} ms, {milliseconds / sum(stages_ms.values()):.0%}"
        draw.text((right + 8, y), value, TEXT_COLOR, font, "lm")
    return chart
