"""Writes the parts of /proc and /sys that a test needs, laid out as Linux has them."""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def seen(observations):
    return [(each.code, list(each.ranks)) for each in observations if each.ranks]
