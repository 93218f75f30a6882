"""Writes a small dataset to try things on: shapes/train.jsonl, shapes/test.jsonl and their pictures."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw


def write_shapes(path, count, seed):
    rng = random.Random(seed)
    (path.parent / "images").mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as rows:
        for number in range(count):
            colour = rng.choice(["red", "green", "blue", "yellow"])
            shape = rng.choice(["ellipse", "rectangle"])
            box = rng.randint(20, 120), rng.randint(20, 90), rng.randint(260, 380), rng.randint(200, 280)
            picture = Image.new("RGB", (400, 300), "white")
            getattr(ImageDraw.Draw(picture), shape)(box, fill=colour)
            name = f"{path.stem}-{number}"
            picture.save(path.parent / f"images/{name}.jpg")
            answer = f"shape={shape}; colour={colour}"
            row = {"id": name, "image": f"images/{name}.jpg", "question": "Label it.", "answer": answer}
            print(json.dumps(row), file=rows)
    return path


if __name__ == "__main__":
    write_shapes(Path("shapes/train.jsonl"), 40, seed=0)
    write_shapes(Path("shapes/test.jsonl"), 8, seed=1)
