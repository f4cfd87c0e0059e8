//! The dashboard: its API on every backend, its guards, and its page in a browser.
#![cfg(feature = "admin")]

#[macro_use]
extern crate macro_rules_attribute;

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod aim;
mod api;
mod browser;
mod guards;
mod page;

use serde_json::Value;
use support::shop::{Reply, Shop, TOKEN, http};

impl Shop {
    fn call(&self, method: &str, path: &str, body: &str) -> Reply {
        let bearer = format!("Bearer {TOKEN}");
        let headers = [("authorization", &*bearer), ("content-type", "application/json")];
        http(method, &format!("{}/{path}", self.url), &headers, body)
    }

    #[track_caller]
    fn get(&self, path: &str) -> Value {
        let reply = self.call("GET", &format!("api/{path}"), "");
        assert_eq!(reply.status, 200, "{}", reply.text);
        reply.json
    }

    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        let reply = self.call("POST", &format!("api/{path}"), &body.to_string());
        assert_eq!(reply.status, 200, "{}", reply.text);
        reply.json
    }

    fn line(&self, name: &str) -> Value {
        let status = self.get("status");
        status["lines"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap().clone()
    }
}
