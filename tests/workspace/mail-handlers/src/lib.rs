//! Nothing but a subscriber.

use std::sync::Arc;

use sidework::{Context, Dependencies, Error, Event, JobResult, Subscriber};

#[derive(serde::Serialize, serde::Deserialize)]
struct UserRegistered(String);

impl Event for UserRegistered {
    const NAME: &'static str = "user.registered";
}

struct WelcomeEmail;

impl Subscriber for WelcomeEmail {
    type Event = UserRegistered;
    const NAME: &'static str = "welcome-email";

    fn build(_: &Dependencies) -> Result<Self, Error> {
        Ok(Self)
    }

    async fn handle(&self, event: Arc<UserRegistered>, _: Context) -> JobResult {
        println!("welcome, {}", event.0);
        Ok(())
    }
}

sidework::register!(WelcomeEmail);
