//! Names no item of the crate whose subscriber it runs, so the linker is free to drop them all.

use mail_handlers as _;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), sidework::Error> {
    let host = sidework::Host::builder().discover("mail-handlers").start().await?;
    host.bus().publish_json(r#"{"event":"user.registered","payload":"a@example.com"}"#).await?;
    host.shutdown().await;
    Ok(())
}
