"""An open page follows the cluster, and says so when it cannot."""

from selenium.webdriver.common.by import By

from tests.support import fleet
from tests.support.absence import database_away
from tests.support.dashboard import dashboard
from tests.support.waiting import until
from tests.ui.reading import texts

NEWEST = "#events tbody tr:first-child .state"
# The page's own timer is taken over, so that a test decides when each refresh happens.
OWN_TIMER = "window.setTimeout = (callback) => { window.due = callback; }"


def refresh(browser):
    browser.execute_async_script("window.due().then(arguments[0])")


def open_page(browser, address):
    script = browser.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": OWN_TIMER})
    browser.get(address)
    browser.execute_cdp_cmd("Page.removeScriptToEvaluateOnNewDocument", script)


def test_events_arrive_by_themselves_and_leave_typing_alone(browser, url, client):
    with dashboard(url) as address:
        browser.get(address + "/events")
        field = browser.find_element(By.NAME, "node")
        field.send_keys("half typed")
        client.pause_pool()
        until(lambda: texts(browser, NEWEST) == ["pool.paused"])
        assert browser.switch_to.active_element == field
        assert field.get_property("value") == "half typed"


def test_an_update_keeps_the_focus_and_can_be_paused(browser, url, client):
    fleet.populate(url)
    with dashboard(url) as address:
        open_page(browser, address)
        browser.execute_script("document.querySelector('.map [href$=b]').focus()")
        client.cordon("b")
        refresh(browser)
        assert browser.switch_to.active_element.accessible_name.startswith("b: cordoned")

        browser.find_element(By.ID, "pause").click()
        client.uncordon("b")
        refresh(browser)
        assert texts(browser, NEWEST) == ["node.cordoned"]
        browser.find_element(By.ID, "pause").click()
        refresh(browser)
        assert texts(browser, NEWEST) == ["node.ready"]


def test_an_outage_is_shown_and_recovered_from(browser, url, server_url):
    fleet.populate(url)
    with dashboard(url) as address:
        open_page(browser, address + "/nodes")
        stale = browser.find_element(By.ID, "stale")
        with database_away(server_url, url):
            refresh(browser)
            assert stale.text.startswith("The database is away. This is how it was at")
            assert texts(browser, "#nodes td:first-child") == list("abcdg")
        refresh(browser)
        assert not stale.is_displayed()

        with database_away(server_url, url):
            browser.get(address + "/services")
            assert texts(browser, "h1") == ["The database is away"]
        until(lambda: browser.title == "Services · Berth")
        open_page(browser, address)
    refresh(browser)
    assert "server does not answer" in browser.find_element(By.ID, "stale").text
