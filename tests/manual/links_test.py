"""Every link between the manual's pages must lead to a file, and to a heading if it names one."""

import re
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


class Links(unittest.TestCase):
    def test_they_lead_somewhere_and_the_readme_lists_every_page(self):
        readme, pages = ROOT / "README.md", set((ROOT / "docs").rglob("*.md"))
        listed = set()
        for page in [readme, *pages]:
            for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([^)]*))?\)", prose(page)):
                target = (page.parent / name).resolve() if name else page
                with self.subTest(page=page.name, link=f"{name}#{anchor}"):
                    self.assertTrue(target.exists())
                    if anchor:
                        self.assertIn(anchor, anchors(target))
                if page == readme:
                    listed.add(target)
        self.assertEqual(pages - listed, set())


if __name__ == "__main__":
    unittest.main()
