//! Subscribers as closures and as types, and the dependencies of the latter.

use std::any::{Any, TypeId, type_name};
use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use super::Bus;
use super::{Context, ContextInner};
use crate::backend::CallHandler;
use crate::backend::outbox::{self, OutboxEvent};
use crate::config::{RabbitMqConfig, Settings};
use crate::error::{Error, ErrorKind};
use crate::event::{AnyEvent, Event, EventType};
use crate::queue::Queue;
use crate::work::{self, BoxTask, JobOutput, JobResult};

/// A subscriber as a type. Each delivery gets a fresh instance.
///
/// ```
/// use std::sync::Arc;
/// use sidework::{Context, Dependencies, Error, Host, JobResult, Subscriber};
/// # #[derive(serde::Serialize, serde::Deserialize)] struct UserRegistered { email: String }
/// # impl sidework::Event for UserRegistered { const NAME: &'static str = "user.registered"; }
/// # #[derive(Clone)] struct Mailer;
/// # impl Mailer { async fn send(&self, _: &str) -> std::io::Result<()> { Ok(()) } }
///
/// struct WelcomeEmail { mailer: Mailer }
///
/// impl Subscriber for WelcomeEmail {
///     type Event = UserRegistered;
///     const NAME: &'static str = "welcome-email";
///
///     fn build(dependencies: &Dependencies) -> Result<Self, Error> {
///         Ok(Self { mailer: dependencies.get()? })
///     }
///
///     async fn handle(&self, event: Arc<UserRegistered>, _cx: Context) -> JobResult {
///         Ok(self.mailer.send(&event.email).await?)
///     }
/// }
///
/// sidework::register!(WelcomeEmail);
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Error> {
/// let host = Host::builder().provide(Mailer).discover(module_path!()).start().await?;
/// # host.shutdown().await; Ok(()) }
/// ```
pub trait Subscriber: Sized + Send + Sync + 'static {
    /// The event that it handles.
    type Event: Event;

    /// Identifies it in configuration, failure records and stores. Unique within a host.
    const NAME: &'static str;

    /// Makes an instance: once at start, to check the dependencies, and once for each attempt.
    ///
    /// # Errors
    ///
    /// If a dependency is missing, which keeps the host from starting.
    fn build(dependencies: &Dependencies) -> Result<Self, Error>;

    /// Handles one delivery.
    fn handle(
        &self,
        event: Arc<Self::Event>,
        cx: Context,
    ) -> impl Future<Output = JobResult> + Send;

    /// Its controls, which `[subscribers.NAME]` can override.
    fn settings() -> Settings {
        Settings::new()
    }
}

/// Lets [`Builder::discover`](crate::Builder::discover) find a [`Subscriber`] type.
#[macro_export]
macro_rules! register {
    ($subscriber:ty) => {
        $crate::__private::submit! {
            $crate::__private::Registration::new::<$subscriber>(::core::module_path!())
        }
    };
}

/// A subscriber type, and the module that registered it.
#[derive(Debug)]
pub struct Registration {
    module: &'static str,
    subscription: fn() -> Subscription,
}

inventory::collect!(Registration);

impl Registration {
    /// Called by `register!`.
    pub const fn new<S: Subscriber>(module: &'static str) -> Self {
        Self { module, subscription: Subscription::of_type::<S> }
    }

    /// The subscribers registered in any of these crates or modules, or below them.
    pub(crate) fn discover(paths: &[String]) -> Result<Vec<Subscription>, Error> {
        let all = || inventory::iter::<Self>.into_iter();
        if let Some(path) = paths.iter().find(|path| !all().any(|found| found.is_under(path))) {
            let message = format!(
                "discover({path:?}) found no subscriber: check the name, that each type has its \
                 `sidework::register!`, and that the program links that crate (`use the_crate as _;`)"
            );
            return Err(Error::new(ErrorKind::Setup, message));
        }
        let wanted = all().filter(|found| paths.iter().any(|path| found.is_under(path)));
        Ok(wanted.map(|found| (found.subscription)()).collect())
    }

    fn is_under(&self, path: &str) -> bool {
        // Cargo turns the hyphens of a package's name into underscores.
        let rest = self.module.strip_prefix(&path.replace('-', "_"));
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with("::"))
    }
}

/// The values given to [`Builder::provide`](crate::Builder::provide), by type.
#[derive(Default)]
pub struct Dependencies(HashMap<TypeId, Box<dyn Any + Send + Sync>>);

impl Dependencies {
    /// A clone of the value of this exact type.
    ///
    /// # Errors
    ///
    /// If none was provided.
    pub fn get<T: Clone + 'static>(&self) -> Result<T, Error> {
        let value = self.0.get(&TypeId::of::<T>()).and_then(|value| value.downcast_ref());
        value.cloned().ok_or_else(|| {
            let message =
                format!("no `{}` was provided: pass one to `Builder::provide`", type_name::<T>());
            Error::new(ErrorKind::Setup, message)
        })
    }

    pub(crate) fn insert<T: Send + Sync + 'static>(&mut self, value: T) -> Result<(), Error> {
        match self.0.insert(TypeId::of::<T>(), Box::new(value)) {
            None => Ok(()),
            Some(_) => Err(Error::new(
                ErrorKind::Setup,
                format!("`{}` was provided twice", type_name::<T>()),
            )),
        }
    }
}

impl fmt::Debug for Dependencies {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dependencies").field("len", &self.0.len()).finish()
    }
}

type Handler = Arc<dyn Fn(AnyEvent, Context) -> JobResult<BoxTask> + Send + Sync>;
type MakeHandler = Box<dyn FnOnce(&Arc<Dependencies>) -> Result<Handler, Error> + Send>;

/// A subscriber of either form, before the host starts.
pub(crate) struct Subscription {
    pub(crate) name: String,
    pub(crate) event: EventType,
    pub(crate) settings: Settings,
    make_handler: MakeHandler,
}

impl Subscription {
    pub(crate) fn of_closure<E, F, Fut>(name: String, settings: Settings, closure: F) -> Self
    where
        E: Event,
        F: Fn(Arc<E>, Context) -> Fut + Send + Sync + 'static,
        Fut: Future<Output: JobOutput<Value = ()>> + Send + 'static,
    {
        let handler: Handler =
            Arc::new(move |event, cx| Ok(work::started(closure(downcast(event)?, cx))));
        Self {
            name,
            event: EventType::of::<E>(),
            settings,
            make_handler: Box::new(|_| Ok(handler)),
        }
    }

    pub(crate) fn of_type<S: Subscriber>() -> Self {
        let make_handler = |dependencies: &Arc<Dependencies>| -> Result<Handler, Error> {
            S::build(dependencies).map_err(|error| {
                Error::wrap(ErrorKind::Setup, format!("subscriber {:?}", S::NAME), error)
            })?;
            let dependencies = Arc::clone(dependencies);
            Ok(Arc::new(move |event, cx| {
                let (instance, event) = (S::build(&dependencies)?, downcast(event)?);
                Ok(work::started(async move { instance.handle(event, cx).await }))
            }))
        };
        Self {
            name: S::NAME.to_owned(),
            event: EventType::of::<S::Event>(),
            settings: S::settings(),
            make_handler: Box::new(make_handler),
        }
    }

    /// Takes events from committed transactions to the broker. It never asks for its token, so that
    /// an event which the broker has confirmed is not sent again because of a shutdown.
    pub(crate) fn of_outbox(config: &RabbitMqConfig) -> Self {
        let (name, settings) = outbox::relay(config);
        Self::of_closure(name, settings, async |event: Arc<OutboxEvent>, cx: Context| {
            let bus = cx.bus();
            let result = bus.0.router.forward(&event, cx.envelope).await?;
            Ok(bus.check_result(&event.event, result)?)
        })
    }

    /// Makes its handler, and gives that to its inbox.
    pub(crate) fn connect(
        self,
        dependencies: &Arc<Dependencies>,
        queue: Queue,
        bus: &Bus,
    ) -> Result<(), Error> {
        let (handler, for_workers) = ((self.make_handler)(dependencies)?, bus.clone());
        bus.0.inboxes[&self.name].connect(move |inbox, slot| -> CallHandler {
            let (queue, bus, handler) = (queue.clone(), for_workers.clone(), Arc::clone(&handler));
            let inner = Arc::new(ContextInner { queue, bus, slot: Some((inbox, slot)) });
            Box::new(move |event, envelope, info| {
                handler(event, Context::new(Arc::clone(&inner), envelope, info))
            })
        });
        Ok(())
    }
}

#[inline]
fn downcast<E: Event>(event: AnyEvent) -> JobResult<Arc<E>> {
    event.downcast().map_err(|_| "the event is of another type".into())
}
