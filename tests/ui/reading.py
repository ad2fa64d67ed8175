"""Reading a page that may refresh at any moment."""


def texts(browser, selector):
    """In one step, as an element found earlier may have been replaced since."""
    script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent.trim())"
    return browser.execute_script(script, selector)
