use std::time::Duration;

use serde_json::json;
use sidework::Schedule;

use crate::browser::{Browser, ENTER, ESCAPE, TAB};
use crate::support::shop::{Order, Shop, TOKEN};
use crate::support::{Backend, Kind};

async fn sign_in(shop: &Shop) -> Browser {
    let browser = Browser::start();
    browser.send("url", json!({"url": shop.url}));
    browser.sees("#sign-in", "Admin token").await;
    browser.press(&format!("{TOKEN}{ENTER}"));
    browser.sees("main h1", "Overview").await;
    browser
}

#[apply(threaded_test)]
#[ignore = "needs chromium and chromedriver"]
async fn every_action_works_by_mouse() {
    let hourly = Schedule::every(Duration::from_secs(3600));
    let backend = &Backend::new(Kind::Memory);
    let shop = Shop::open_with(backend, |it| it.schedule("sweep", hourly, async |_| ())).await;
    shop.fail(&["no box 1", "no box 2", "no box 3", "torn 4", "torn 5", "wet"]).await;
    shop.mend();
    shop.host.queue().enqueue(async |token| token.cancelled().await).await.unwrap();
    let browser = sign_in(&shop).await;

    browser.click("[data-key=ship] button", "Pause").await;
    browser.sees("[data-key=ship] .pill", "Paused").await;
    assert!(shop.is_paused());
    browser.click("[data-key=ship] button", "Resume").await;
    eventually!(!shop.is_paused());

    browser.click("header [href='#/running']", "Running").await;
    browser.click("td button", "Cancel").await;
    browser.click("#confirm-yes", "Cancel work").await;
    browser.sees("main", "Nothing is running").await;
    assert_eq!(shop.host.queue().stats().counts.cancelled, 1);

    browser.click("header [href='#/schedules']", "Schedules").await;
    browser.sees("[data-key=sweep] time", "in ").await;

    browser.click("header [href='#/dead-letters']", "Dead letters").await;
    browser.click(".letter", "wet").await;
    browser.click("#details .primary", "Replay").await;
    shop.ships(&[6]).await;
    browser.sees(".toolbar", "5 shown").await;

    browser.click(".groups li:nth-child(2) a", "no box #").await;
    browser.sees(".toolbar", "3 shown").await;
    browser.click(".toolbar .risky", "Discard all that match").await;
    browser.sees("#confirm", "Discard 3 dead letters?").await;
    browser.click("#confirm-no", "Go back").await;
    browser.click(".toolbar .primary", "Replay all that match").await;
    browser.click("#confirm-yes", "Replay").await;
    shop.ships(&[1, 2, 3, 6]).await;
    browser.sees("#toast", "Replayed 3").await;

    browser.click(".groups a", "All errors").await;
    browser.sees(".toolbar", "2 shown").await;
    browser.click(".toolbar input", "").await;
    browser.click(".toolbar .risky", "Discard selected").await;
    browser.click("#confirm-yes", "Discard").await;
    browser.sees("main", "No dead letters").await;
    assert_eq!(shop.dead().await, 0);
    shop.ships(&[1, 2, 3, 6]).await;
    browser.assert_clean_console();

    browser.click("#sign-out", "Sign out").await;
    browser.sees("#sign-in", "Admin token").await;
    browser.press(&format!("wrong{ENTER}"));
    browser.sees("#sign-in-error", "wrong").await;
}

#[apply(threaded_test)]
#[ignore = "needs chromium and chromedriver"]
async fn the_keyboard_is_enough() {
    let shop = Shop::open(&Backend::new(Kind::Memory)).await;
    shop.fail(&["no box 1", "no box 2", "no box 3", "wet"]).await;
    shop.mend();
    let browser = sign_in(&shop).await;

    browser.sees("[data-key=ship] button", "Pause").await;
    browser.press(&format!("jj{TAB}{TAB}{ENTER}"));
    browser.sees("[data-key=ship] button:focus", "Resume").await;
    browser.press(ENTER);
    eventually!(!shop.is_paused());

    browser.press("?");
    browser.sees("#keys", "Keyboard").await;
    browser.press(&format!("{ESCAPE}/box{ENTER}"));
    browser.sees(".toolbar", "3 shown").await;
    browser.press(&format!("j{ENTER}"));
    browser.sees("#details .error", "no box 3").await;
    browser.press(&format!("{ESCAPE}xjjxr"));
    browser.sees("#confirm", "Replay 2 dead letters?").await;
    browser.press(&format!("{TAB}{ENTER}"));
    shop.ships(&[1, 3]).await;

    browser.sees(".toolbar", "1 shown").await;
    browser.press("jxd");
    browser.sees("#confirm", "Discard 1 dead letter?").await;
    browser.press(&format!("{TAB}{ENTER}"));
    browser.sees("main", "None match").await;
    assert_eq!(shop.dead().await, 1);
    browser.press("2");
    browser.sees("main h1", "Running").await;
    browser.assert_clean_console();
}

#[apply(threaded_test)]
#[ignore = "needs chromium and chromedriver"]
async fn markup_stays_text_and_nothing_overflows_a_phone() {
    const MARKUP: &str =
        "<img class=injected src=x onerror='window.ran=true'></pre><b class=injected>";
    let shop = Shop::open(&Backend::new(Kind::Memory)).await;
    let order = Order { number: u64::MAX, text: format!("{MARKUP}{}", "w".repeat(300)) };
    shop.host.bus().publish(order).await.unwrap();
    eventually!(shop.dead().await == 1);
    let browser = sign_in(&shop).await;

    browser.resize(375);
    for (key, text) in [("1", "Throughput"), ("2", "Nothing"), ("3", "No sched"), ("4", MARKUP)] {
        browser.press(key);
        browser.sees("main", text).await;
        let overflow =
            "document.documentElement.scrollWidth - document.documentElement.clientWidth";
        assert_eq!(browser.eval(overflow), 0, "page {key}");
    }
    browser.click(".groups li:nth-child(2) a", MARKUP).await;
    browser.sees(".chips", MARKUP).await;
    browser.click(".letter", MARKUP).await;
    browser.sees("#details .error", MARKUP).await;
    browser.sees("#details .payload", MARKUP).await;
    browser.sees("#details .payload", &u64::MAX.to_string()).await;
    let injected = "[document.querySelector('.injected'), window.ran]";
    assert_eq!(browser.eval(injected), json!([null, null]));
    browser.assert_clean_console();

    browser.press(ESCAPE);
    let background = || browser.eval("getComputedStyle(document.body).backgroundColor");
    let before = background();
    browser.click("#theme", "").await;
    assert_ne!(background(), before);
}

#[cfg(feature = "sqlite")]
#[apply(threaded_test)]
#[ignore = "needs chromium and chromedriver"]
async fn a_process_that_only_watches_claims_no_throughput() {
    let shop = Shop::open(&Backend::new(Kind::Sqlite)).await;
    shop.fail(&["no box"]).await;
    let watcher = sidework::Host::builder().config(shop.backend.config.clone());
    let watcher = watcher.start().await.unwrap();
    let open = tower::layer::util::Identity::new();
    let (url, _server) =
        crate::support::shop::serve(sidework::admin::with_auth(watcher.handle(), open)).await;
    let browser = Browser::start();
    browser.send("url", json!({"url": url}));

    browser.sees("main", "Net change in depth").await;
    browser.sees("[data-key=ship] a.bad", "1").await;
    assert_eq!(browser.eval("/Throughput|default/.test(document.body.innerText)"), false);
    browser.click("[data-key=ship] button", "Pause").await;
    eventually!(shop.is_paused());
    watcher.request_shutdown();
    browser.sees("#problems", "shutting down").await;
    browser.assert_clean_console();
}

#[apply(threaded_test)]
#[ignore = "needs chromium and chromedriver"]
async fn discarding_all_that_match_spares_what_failed_after_the_list_was_shown() {
    let shop = Shop::open(&Backend::new(Kind::Memory)).await;
    shop.fail(&["no box"; 3]).await;
    let browser = sign_in(&shop).await;
    browser.press(&format!("/box{ENTER}"));
    browser.sees(".toolbar", "3 shown").await;
    shop.fail(&["no box"; 2]).await;
    browser.click(".toolbar .risky", "Discard all that match").await;
    browser.sees("#confirm", "Discard 3 dead letters?").await;
    shop.fail(&["no box"; 4]).await;
    browser.click("#confirm-yes", "Discard").await;
    browser.sees("#toast", "Discarded 3").await;
    assert_eq!(shop.dead().await, 6);
}

#[apply(threaded_test)]
#[ignore = "needs chromium and chromedriver"]
async fn behind_one_address_a_cancel_finds_the_process_that_listed_the_work() {
    use std::sync::atomic::{AtomicUsize, Ordering};
    use tower::ServiceExt;
    let mut hosts = Vec::new();
    for _ in 0..2 {
        let builder = sidework::Host::builder().config(sidework::Config::default());
        hosts.push(crate::aim::exporting(builder).start().await.unwrap());
        crate::aim::start_export(&hosts[hosts.len() - 1]).await;
    }
    let open = tower::layer::util::Identity::new;
    let routers: Vec<_> =
        hosts.iter().map(|it| sidework::admin::with_auth(it.handle(), open())).collect();
    // The first process answers all but the first two tries to cancel.
    let tries = std::sync::Arc::new(AtomicUsize::new(0));
    let balancer = move |request: axum::extract::Request| {
        let strays =
            request.uri().path().ends_with("cancel") && tries.fetch_add(1, Ordering::SeqCst) < 2;
        routers[usize::from(strays)].clone().oneshot(request)
    };
    let (url, _server) = crate::support::shop::serve(axum::Router::new().fallback(balancer)).await;
    let browser = Browser::start();
    browser.send("url", json!({"url": format!("{url}/#/running")}));
    browser.click("td button", "Cancel").await;
    browser.click("#confirm-yes", "Cancel work").await;
    browser.sees("main", "Nothing is running").await;
    assert_eq!(hosts[1].running("export").unwrap().len(), 1);
}
