//! Roles with few rights, and databases that take no writes.

use sidework::Publication;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{ConnectOptions, Connection};

use crate::connecting::at;
use crate::support::sql::{OTHER_CLIENTS, Sql};
use crate::support::{Backend, Number, Seen, assert_mentions, configured, fail, ms};

suite! {
    sql: [a_database_that_takes_no_writes_is_not_ready],
    server: [
        a_missing_right_is_refused_by_name_and_the_manuals_grants_are_enough,
        a_right_that_is_taken_away_shows_in_the_health,
        another_role_publishes_through_the_view_into_a_users_schema,
        a_publisher_of_format_1_keeps_its_rights,
        the_store_follows_the_credentials_of_its_pool,
    ],
}

/// Roles belong to the whole server, so each has a name of its own. The store drops it.
struct TestRole(String);

impl TestRole {
    async fn create(store: &Backend) -> Self {
        let name = format!("sidework_test_{}", uuid::Uuid::new_v4().simple());
        store.sql().await.run(&format!("CREATE ROLE {name} LOGIN PASSWORD 'test'")).await;
        store.database.as_ref().unwrap().roles.lock().push(name.clone());
        Self(name)
    }

    fn options(&self, store: &Backend) -> PgConnectOptions {
        store.postgres().username(&self.0).password("test")
    }

    fn url(&self, store: &Backend) -> String {
        self.options(store).to_url_lossy().to_string()
    }

    /// Runs the grants that the manual lists for this role.
    async fn grant_as(&self, store: &Backend, role: &str) {
        let manual = include_str!("../../docs/postgres.md");
        let grants = manual.split(';').filter(|grant| grant.ends_with(&format!("TO {role}")));
        let grants: Vec<_> = grants.map(|text| &text[text.rfind("GRANT").unwrap()..]).collect();
        assert!(!grants.is_empty());
        let script = grants.join(";").replace(&format!("TO {role}"), &format!("TO {}", self.0));
        store.sql().await.run(&script).await;
    }
}

async fn a_missing_right_is_refused_by_name_and_the_manuals_grants_are_enough(store: &Backend) {
    store.client().await.shutdown().await;
    let role = TestRole::create(store).await;
    role.grant_as(store, "app").await;
    let revoke = format!("REVOKE ALL ON SEQUENCE sidework_delivery_ids FROM {}", role.0);
    store.sql().await.run(&revoke).await;
    for builder in [at(role.url(store)), at(role.url(store)).subscribe("a", Seen::new().numbers())]
    {
        let error = builder.start().await.unwrap_err();
        assert_mentions(error, &["lacks", "USAGE ON SEQUENCE sidework_delivery_ids"]);
    }

    role.grant_as(store, "app").await;
    let fails = async |_: std::sync::Arc<Number>, _| fail("no");
    let host = at(role.url(store)).subscribe_with("a", crate::support::retrying(2, ms(1)), fails);
    let host = host.start().await.unwrap();
    let mut db = role.options(store).connect().await.unwrap();
    let event = Publication::new(Number(1)).key("k").unique("u");
    host.bus().publish_in(&mut db, event).await.unwrap();
    crate::support::dead_letters(&host, 1).await;
    host.pause("a").await.unwrap();
    assert_eq!(host.bus().replay(&sidework::Filter::all()).await.unwrap().replayed, 1);
    assert_eq!(host.retire("a").await.unwrap(), 1);
}

async fn a_right_that_is_taken_away_shows_in_the_health(store: &Backend) {
    store.client().await.shutdown().await;
    let (role, seen) = (TestRole::create(store).await, Seen::new());
    role.grant_as(store, "app").await;
    let host = at(role.url(store)).subscribe("a", seen.numbers()).start().await.unwrap();
    store
        .sql()
        .await
        .run(&format!("REVOKE ALL ON SEQUENCE sidework_delivery_ids FROM {}", role.0))
        .await;
    store.client().await.bus().publish(Publication::new(Number(1)).delay(ms(1))).await.unwrap();
    eventually!(!host.health().is_ready());
    assert_mentions(host.health().problems.concat(), &["delayed", "sidework_delivery_ids"]);
    role.grant_as(store, "app").await;
    seen.wait_for(1).await;
    eventually!(host.health().is_ready());
}

async fn a_database_that_takes_no_writes_is_not_ready(store: &Backend) {
    store.web().await.shutdown().await;
    let host = configured(|config| {
        let is_file = store.url().starts_with("sqlite");
        let read_only =
            if is_file { "?mode=ro" } else { "&options=-cdefault_transaction_read_only%3Don" };
        config.store.url = Some(format!("{}{read_only}", store.url()));
        config.store.consume = false;
        config.store.migrate = false;
    });
    let host = host.start().await.unwrap();
    assert_mentions(host.health().problems.concat(), &["takes no writes", "read"]);
    assert_eq!(host.backlogs().await.unwrap().len(), 1);
}

async fn another_role_publishes_through_the_view_into_a_users_schema(store: &Backend) {
    let (owner, other) = (TestRole::create(store).await, TestRole::create(store).await);
    let mut sql = store.sql().await;
    sql.run(&format!("CREATE SCHEMA AUTHORIZATION {}", owner.0)).await;
    let seen = Seen::new();
    let _host = at(owner.url(store)).subscribe("a", seen.numbers()).start().await.unwrap();
    let (schema, other_name) = (&owner.0, &other.0);
    sql.run(&format!(
        "GRANT USAGE ON SCHEMA {schema} TO {other_name}; GRANT INSERT ON {schema}.sidework_events TO {other_name}"
    ))
    .await;
    let mut outsider = Sql::Postgres(other.options(store).connect().await.unwrap());
    outsider.run(&format!("INSERT INTO {schema}.sidework_events VALUES ('number', '7')")).await;
    assert_eq!(seen.wait_for(1).await, [7]);
    outsider.try_run(&format!("SELECT FROM {schema}.sidework_deliveries")).await.unwrap_err();
}

async fn a_publisher_of_format_1_keeps_its_rights(store: &Backend) {
    let role = TestRole::create(store).await;
    let mut sql = store.sql().await;
    sql.run(include_str!("fixtures/postgres-1.sql")).await;
    sql.run(&format!(
        "GRANT SELECT ON sidework_schema, sidework_subscribers TO {0};
         GRANT INSERT ON sidework_deliveries, sidework_dead_letters TO {0};
         GRANT USAGE ON SEQUENCE sidework_delivery_ids TO {0}",
        role.0
    ))
    .await;
    assert_mentions(
        at(role.url(store)).start().await.unwrap_err(),
        &["cannot migrate to format 2"],
    );
    store.client().await.shutdown().await;
    let host = at(role.url(store)).start().await.unwrap();
    let event = |key| Publication::new(Number(1)).unique(key);
    host.bus().publish(event("one")).await.unwrap();
    let mut db = role.options(store).connect().await.unwrap();
    let mut transaction = db.begin().await.unwrap();
    host.bus().publish_in(&mut transaction, event("other")).await.unwrap();
    assert!(
        host.bus().publish_in(&mut transaction, event("one")).await.unwrap_err().is_duplicate()
    );
    transaction.commit().await.unwrap();
}

async fn the_store_follows_the_credentials_of_its_pool(store: &Backend) {
    store.client().await.shutdown().await;
    let roles = [TestRole::create(store).await, TestRole::create(store).await];
    for role in &roles {
        role.grant_as(store, "app").await;
    }
    let (pool, seen) =
        (PgPoolOptions::new().connect_lazy_with(roles[0].options(store)), Seen::new());
    let host = configured(|_| ()).postgres_pool(pool.clone()).subscribe("a", seen.numbers());
    let host = host.start().await.unwrap();
    let listeners = |role: &TestRole| {
        format!("{OTHER_CLIENTS} AND usename = '{}' AND query LIKE 'LISTEN%'", role.0)
    };
    eventually!(store.rows(&listeners(&roles[0])).await == 1);

    pool.set_connect_options(roles[1].options(store));
    let old = &roles[0].0;
    let lock_out =
        format!("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{old}'");
    let mut sql = store.sql().await;
    sql.run(&format!("ALTER ROLE {old} NOLOGIN")).await;
    sql.run(&lock_out).await;
    host.bus().publish(Number(1)).await.unwrap();
    seen.wait_for(1).await;
    eventually!(store.rows(&listeners(&roles[1])).await == 1);
}
