//! What an error tells: its cause, and whether the event may have been stored.

use std::error::Error as _;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sidework::{ErrorKind, Event, JobError, Publication};

use crate::support::sql::{Act, PostgresProxy, Task};
use crate::support::{Backend, backlog, ms};

suite! {
    sql: [a_refusal_is_certain_and_has_its_source, no_source_quotes_a_sensitive_payload],
    server: [a_lost_answer_leaves_the_event_in_doubt_and_a_failed_connection_does_not],
}

async fn a_refusal_is_certain_and_has_its_source(store: &Backend) {
    let web = store.web().await;
    store.refuse("INSERT", "sidework_deliveries", "1 = 1").await;
    let task = || Publication::new(Task(1, Act::Pass));
    let errors = [
        web.bus().publish(task()).await.unwrap_err(),
        web.bus().publish_all([task().unique("u"), task()]).await.unwrap_err(),
        web.bus().publish_json(r#"{"event":"task","payload":[1,"Pass"]}"#).await.unwrap_err(),
    ];
    for error in errors {
        assert_eq!((error.kind(), error.may_have_been_stored()), (ErrorKind::Store, false));
        let cause: &sqlx::Error = error.source().unwrap().downcast_ref().unwrap();
        assert_eq!(cause.as_database_error().unwrap().message(), "not this one");
        // A handler that passes it on does not repeat the cause.
        assert_eq!(JobError::from(error).to_string().matches("not this one").count(), 1);
    }
}

async fn no_source_quotes_a_sensitive_payload(store: &Backend) {
    #[derive(Serialize, Deserialize)]
    struct Pin(u32);
    impl Event for Pin {
        const NAME: &'static str = "pin";
        const SENSITIVE: bool = true;
    }
    let host = store.builder().subscribe("a", async |_: Arc<Pin>, _| ()).start().await.unwrap();
    host.pause("a").await.unwrap();
    let index = "CREATE UNIQUE INDEX one_each ON sidework_deliveries (payload)";
    store.sql().await.run(index).await;
    host.bus().publish(Pin(97531)).await.unwrap();
    let errors = [
        host.bus().publish(Pin(97531)).await.unwrap_err(),
        host.bus().publish_json(r#"{"event":"pin","payload":"97531"}"#).await.unwrap_err(),
    ];
    for error in errors {
        let told = format!("{error:?} {:?}", error.source());
        assert!(!told.contains("97531"), "{told}");
    }
}

async fn a_lost_answer_leaves_the_event_in_doubt_and_a_failed_connection_does_not(store: &Backend) {
    let (web, proxy) = (store.web().await, PostgresProxy::start(store).await);
    let host = proxy.builder(|config| config.store.timeout = ms(1000)).start().await.unwrap();
    let task = || Publication::new(Task(1, Act::Pass));
    proxy.lose_commit_after("INSERT 0 2");
    let error = host.bus().publish_all([task().unique("u"), task()]).await.unwrap_err();
    assert!(error.may_have_been_stored(), "{error}");
    assert_eq!(backlog(&web, "work").await.waiting, 2);

    host.bus().publish(task()).await.unwrap();
    proxy.freeze();
    assert!(host.bus().publish(task()).await.unwrap_err().may_have_been_stored());
    proxy.cut();
    // The first call may still find a connection, whose end it learns of only after sending.
    eventually!(!host.bus().publish(task()).await.unwrap_err().may_have_been_stored());
}
