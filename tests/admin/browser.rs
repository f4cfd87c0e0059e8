//! Headless Chromium, through WebDriver.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::support::shop::http;

pub(crate) const ENTER: &str = "\u{e007}";
pub(crate) const ESCAPE: &str = "\u{e00c}";
pub(crate) const TAB: &str = "\u{e004}";

pub(crate) struct Browser {
    driver: Child,
    session: String,
}

impl Browser {
    pub(crate) fn start() -> Self {
        let path = std::env::var_os("PATH").unwrap();
        let mut programs = std::env::split_paths(&path).map(|folder| folder.join("chromium"));
        let chromium = programs.find(|it| it.is_file()).expect("this test needs chromium on PATH");
        let driver = Command::new("chromedriver").arg("--port=0").stdout(Stdio::piped()).spawn();
        let driver = driver.expect("this test needs chromedriver on PATH");
        let mut browser = Self { driver, session: String::new() };

        let mut lines = BufReader::new(browser.driver.stdout.as_mut().unwrap()).lines();
        let port = lines.find_map(|line| {
            Some(line.ok()?.split_once("successfully on port ")?.1.trim_end_matches('.').to_owned())
        });
        let url = format!("http://127.0.0.1:{}/session", port.expect("chromedriver ended"));

        let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync \
            --disable-background-networking --disable-component-update --disable-dev-shm-usage";
        let is_root = Command::new("id").arg("-u").output().is_ok_and(|id| id.stdout == b"0\n");
        let args: Vec<_> = flags.split(' ').chain(is_root.then_some("--no-sandbox")).collect();
        let wanted = json!({"capabilities": {"alwaysMatch": {
            "goog:chromeOptions": {"binary": chromium, "args": args},
            "goog:loggingPrefs": {"browser": "SEVERE"},
        }}});
        let reply = http("POST", &url, &[], &wanted.to_string());
        let id = reply.json["value"]["sessionId"].as_str().expect(&reply.text);
        browser.session = format!("{url}/{id}");
        browser.resize(1280);
        browser
    }

    #[track_caller]
    pub(crate) fn send(&self, command: &str, body: Value) -> Value {
        let mut reply =
            http("POST", &format!("{}/{command}", self.session), &[], &body.to_string());
        assert_eq!(reply.status, 200, "{command} {body}: {}", reply.json["value"]["message"]);
        reply.json["value"].take()
    }

    pub(crate) fn resize(&self, width: u32) {
        let params =
            json!({"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false});
        let command = "Emulation.setDeviceMetricsOverride";
        self.send("goog/cdp/execute", json!({"cmd": command, "params": params}));
    }

    #[track_caller]
    pub(crate) fn eval(&self, expression: &str) -> Value {
        self.send("execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    /// Waits until the first element that matches is visible and has this text.
    pub(crate) async fn sees(&self, selector: &str, text: &str) {
        let (selector, text) = (json!(selector), json!(text));
        let test = format!(
            "[document.querySelector({selector})].some(it => it?.checkVisibility() && it.textContent.includes({text}))"
        );
        eventually!(self.eval(&test) == true, "{text} in {selector}");
    }

    /// Clicks with the mouse, once the element has this text.
    pub(crate) async fn click(&self, selector: &str, text: &str) {
        self.sees(selector, text).await;
        let found = self.send("element", json!({"using": "css selector", "value": selector}));
        let id = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.send(&format!("element/{id}/click"), json!({}));
    }

    pub(crate) fn press(&self, keys: &str) {
        let stroke = |key: char| ["keyDown", "keyUp"].map(|it| json!({"type": it, "value": key}));
        let actions: Vec<_> = keys.chars().flat_map(stroke).collect();
        self.send("actions", json!({"actions": [{"type": "key", "id": "k", "actions": actions}]}));
    }

    /// Script errors, and whatever the content security policy had to block.
    #[track_caller]
    pub(crate) fn assert_clean_console(&self) {
        let log = self.send("se/log", json!({"type": "browser"}));
        let errors = log.as_array().unwrap().iter().filter(|it| it["source"] != "network");
        assert_eq!(errors.collect::<Vec<_>>(), Vec::<&Value>::new());
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if !self.session.is_empty() {
            http("DELETE", &self.session, &[], "");
        }
        let _ = self.driver.kill();
        let _ = self.driver.wait();
    }
}
