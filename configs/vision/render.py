"""Draws small tables of random numbers, and writes each one's Markdown beside its image.

python configs/vision/render.py [FOLDER]
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

ROWS = 120
SUBJECTS = {
    "City": ["Oslo", "Lima", "Cairo", "Perth", "Kyoto", "Quito", "Porto"],
    "Fruit": ["apple", "mango", "plum", "lime", "pear", "fig", "melon"],
    "Team": ["north", "south", "east", "west", "blue", "green", "red"],
}
MEASURES = ["Sales", "Stock", "Price", "Count", "Score", "Cost"]
CELL_WIDTH, CELL_HEIGHT, MARGIN = 130, 56, 12

Table = list[list[str]]


def make_table(chance: random.Random) -> Table:
    subject, measures = chance.choice(list(SUBJECTS)), chance.sample(MEASURES, chance.randint(1, 2))
    names = chance.sample(SUBJECTS[subject], chance.randint(2, 3))
    return [
        [subject, *measures],
        *([name, *(str(chance.randint(1, 999)) for _ in measures)] for name in names),
    ]


def draw(table: Table) -> Image.Image:
    size = (len(table[0]) * CELL_WIDTH + 2 * MARGIN, len(table) * CELL_HEIGHT + 2 * MARGIN)
    image, font = Image.new("RGB", size, "white"), ImageFont.load_default(28)
    pen = ImageDraw.Draw(image)
    for row, cells in enumerate(table):
        for column, text in enumerate(cells):
            left, top = MARGIN + column * CELL_WIDTH, MARGIN + row * CELL_HEIGHT
            pen.rectangle(
                (left, top, left + CELL_WIDTH, top + CELL_HEIGHT), None if row else "#dde3ea", "black"
            )
            pen.text((left + CELL_WIDTH / 2, top + CELL_HEIGHT / 2), text, "black", font, anchor="mm")
    return image


def markdown(table: Table) -> str:
    header, *body = (f"| {' | '.join(cells)} |" for cells in table)
    return "\n".join([header, "|---" * len(table[0]) + "|", *body])


def write(folder: Path) -> None:
    (folder / "images").mkdir(parents=True, exist_ok=True)
    chance = random.Random(0)
    with (folder / "rows.jsonl").open("w", encoding="utf-8") as file:
        for number in range(ROWS):
            table, name = make_table(chance), f"images/{number:03d}.png"
            draw(table).save(folder / name)
            row = {"image": name, "prompt": "Write this table in Markdown.", "answer": markdown(table)}
            file.write(json.dumps(row) + "\n")
    print(f"Wrote {ROWS} rows to {folder / 'rows.jsonl'}.")


if __name__ == "__main__":
    write(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "rendered")
