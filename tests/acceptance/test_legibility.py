"""The controls of the check that the page's tests make in each state."""

import pytest

from tests.support.browser import CHROMIUM, browser_tab, illegible

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")]

PAGE = """
<style>@media (prefers-color-scheme: dark) { .night { background: #222 } }</style>
<p style="color: #767676">just enough</p>
<p style="color: #777">just too faint</p>
<div style="opacity: 0.4"><p>faded</p></div>
<div style="background: #000c"><p>on a dark veil</p></div>
<p class="night">black at night</p>
<style>::placeholder { color: #bbb }</style><input placeholder="a hint">
<p style="color: white; display: none">not shown</p>
<div style="overflow-x: auto"><p style="width: 600px; text-align: right">last column</p></div>
<p style="width: 500px">a wide box</p>
"""


def test_faint_and_cut_off_text_is_found_in_the_views_that_have_it():
    with browser_tab("about:blank") as tab:
        tab.set_content(PAGE)
        faults = illegible(tab)
    everywhere = [
        '"just too faint" has a contrast of 4.48',
        '"faded" has a contrast of 2.85',
        '"on a dark veil" has a contrast of 1.66',
        '"a hint" has a contrast of 1.92',
    ]
    dark = ['"black at night" has a contrast of 1.32']
    phone = ['"last column" is cut off', "the page scrolls sideways"]
    views = {"desktop": [], "desktop-dark": dark, "phone": phone, "phone-dark": phone + dark}
    assert set(faults) == {f"{view}: {fault}" for view, own in views.items() for fault in everywhere + own}
