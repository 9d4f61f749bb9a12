//! Headless Chromium, driven by WebDriver. A test fails if the page has had an error.

use serde_json::{Value, json};

use crate::support::*;

const BROWSER_FLAGS: [&str; 8] = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--window-size=1300,1500",
];

pub struct Browser {
    url: String,
    _driver: Process,
    _profile: tempfile::TempDir,
}

/// WebDriver's codes for keys.
pub const ENTER: &str = "\u{e007}";
pub const ESCAPE: &str = "\u{e00c}";
pub const RIGHT: &str = "\u{e014}";
pub const DOWN: &str = "\u{e015}";

impl Browser {
    pub fn open(page: &str) -> Self {
        let port = free_port();
        let profile = folder();
        let mut arguments = Vec::from(BROWSER_FLAGS.map(String::from));
        arguments.push(format!("--user-data-dir={}", profile.path().display()));
        if rustix::process::geteuid().is_root() {
            arguments.push("--no-sandbox".into());
        }
        let mut browser = Self {
            url: format!("http://127.0.0.1:{port}"),
            _driver: Process::quiet(&["chromedriver", &format!("--port={port}")]),
            _profile: profile,
        };
        Endpoint::new(browser.url.clone()).wait_for("/status");
        let session = browser.post(
            "session",
            json!({"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"args": arguments}}}}),
        );
        browser.url += &format!("/session/{}", session["sessionId"].as_str().unwrap());
        browser.post("url", json!({"url": page}));
        browser
    }

    fn post(&self, command: &str, body: Value) -> Value {
        let request = ureq::post(format!("{}/{command}", self.url))
            .config()
            .proxy(None)
            .http_status_as_error(false)
            .build();
        let mut response = request.send(body.to_string()).unwrap();
        let answer = response.body_mut().read_to_string().unwrap();
        let mut answer: Value = serde_json::from_str(&answer).unwrap();
        answer["value"].take()
    }

    pub fn evaluate(&self, expression: &str) -> Value {
        self.post(
            "execute/sync",
            json!({"script": format!("return {expression}"), "args": []}),
        )
    }

    #[track_caller]
    pub fn wait_for(&self, selector: &str, text: &str) -> String {
        let element = format!(
            "[...document.querySelectorAll({selector:?})].find((element) => element.textContent.includes({text:?}))"
        );
        eventually(&format!("{text} in {selector}"), || {
            if self.evaluate(&format!("!!{element}")) == true {
                Ok(())
            } else {
                Err(format!(
                    "{}\n{:?}",
                    self.evaluate("document.body.innerText"),
                    self.errors()
                ))
            }
        });
        element
    }

    /// Waits until the address and the page agree too.
    #[track_caller]
    pub fn click(&self, selector: &str, text: &str) {
        self.evaluate(&format!("{}.click()", self.wait_for(selector, text)));
        self.settle();
    }

    /// Lets the page handle the events that are due.
    pub fn settle(&self) {
        let script = "setTimeout(() => requestAnimationFrame(arguments[0]), 20)";
        self.post("execute/async", json!({"script": script, "args": []}));
    }

    /// Loads the page anew at an address.
    pub fn visit(&self, page: &str) {
        self.post("url", json!({"url": "about:blank"}));
        self.post("url", json!({"url": page}));
    }

    pub fn address(&self) -> String {
        self.evaluate("location.href").as_str().unwrap().into()
    }

    /// Changes what follows the `#`, as a link does.
    pub fn go(&self, view: &str) {
        self.evaluate(&format!("location.hash = {view:?}"));
        self.settle();
    }

    /// The text of each element that matches.
    pub fn texts(&self, selector: &str) -> Vec<String> {
        let all = format!("[...document.querySelectorAll({selector:?})]");
        serde_json::from_value(self.evaluate(&format!("{all}.map((one) => one.textContent)")))
            .unwrap()
    }

    /// The cells of each row of a table, without its headings.
    pub fn rows(&self, selector: &str) -> Vec<Vec<String>> {
        let rows = format!("[...document.querySelectorAll('{selector} tr:has(td)')]");
        let cells = format!("{rows}.map((row) => [...row.cells].map((cell) => cell.textContent))");
        serde_json::from_value(self.evaluate(&cells)).unwrap()
    }

    /// Presses each key in turn.
    pub fn press(&self, keys: &str) {
        let strokes = keys.chars().flat_map(|key| {
            ["keyDown", "keyUp"].map(|stroke| json!({"type": stroke, "value": key}))
        });
        let keyboard = json!({"type": "key", "id": "keys", "actions": Vec::from_iter(strokes)});
        self.post("actions", json!({"actions": [keyboard]}));
        self.settle();
    }

    /// Drags across an element, between two shares of its width.
    pub fn drag(&self, selector: &str, from: f64, to: f64) {
        let point = |share: f64| {
            let edges = format!("document.querySelector({selector:?}).getBoundingClientRect()");
            let x = self.evaluate(&format!(
                "Math.round({edges}.left + {share} * {edges}.width)"
            ));
            let y = self.evaluate(&format!("Math.round({edges}.top + 5)"));
            json!({"type": "pointerMove", "x": x, "y": y})
        };
        let [down, up] =
            ["pointerDown", "pointerUp"].map(|kind| json!({"type": kind, "button": 0}));
        let mouse = json!({"type": "pointer", "id": "mouse", "actions": [point(from), down, point(to), up]});
        self.post("actions", json!({"actions": [mouse]}));
        self.settle();
    }

    pub fn emulate_width(&self, width: u32) {
        let screen =
            json!({"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false});
        let command = json!({"cmd": "Emulation.setDeviceMetricsOverride", "params": screen});
        self.post("goog/cdp/execute", command);
        self.settle();
    }

    /// Uncaught errors and refused loads since the last call. Answers with an error status are not among them.
    pub fn errors(&self) -> Vec<String> {
        let log = self.post("se/log", json!({"type": "browser"}));
        let entries = log.as_array().unwrap().iter();
        let errors =
            entries.filter(|entry| entry["level"] == "SEVERE" && entry["source"] != "network");
        errors.map(|entry| entry["message"].to_string()).collect()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let errors = if std::thread::panicking() {
            Vec::new()
        } else {
            self.errors()
        };
        let _ = ureq::delete(&self.url).config().proxy(None).build().call();
        assert!(errors.is_empty(), "{errors:#?}");
    }
}
