//! How a producer learns, with no lock, that it must wake a worker (invariant 3).

use super::atomic::{AtomicBool, Ordering, fence};

#[derive(Default)]
pub(super) struct WakeRequest(AtomicBool);

impl WakeRequest {
    /// Called under the lock, when a worker is free. Unless it gives `true`, the next producer to
    /// send an item finds the request.
    #[inline]
    pub(super) fn find_work_or_request(&self, mut has_work: impl FnMut() -> bool) -> bool {
        let found = has_work() || {
            self.set(true);
            // Pairs with the fence in `take`: either this sees the item, or that sees the request.
            fence(Ordering::SeqCst);
            has_work()
        };
        if found {
            self.set(false);
        }
        found
    }

    /// Called by a producer after its send. With `true`, it must take the lock and wake a worker.
    #[inline]
    pub(super) fn take(&self) -> bool {
        fence(Ordering::SeqCst);
        self.set(false)
    }

    #[inline]
    pub(super) fn withdraw(&self) {
        self.set(false);
    }

    /// Tells whether this call changed it. It writes only a change, so that producers keep their
    /// copy of the cache line.
    #[inline]
    fn set(&self, is_set: bool) -> bool {
        self.0.load(Ordering::Relaxed) != is_set && self.0.swap(is_set, Ordering::Relaxed) != is_set
    }
}

#[cfg(test)]
mod tests {
    use loom::sync::atomic::AtomicUsize;
    use loom::sync::{Arc, Mutex};

    use super::*;

    /// The channel is a count, with the orderings that a real one gives.
    #[derive(Default)]
    struct Model {
        request: WakeRequest,
        sent: AtomicUsize,
        received: Mutex<usize>,
    }

    impl Model {
        /// What a free worker does under the lock, and a producer does to wake one.
        fn dispatch(&self) {
            let mut received = self.received.lock().unwrap();
            while self
                .request
                .find_work_or_request(|| self.sent.load(Ordering::Acquire) > *received)
            {
                *received += 1;
            }
        }

        fn push(&self) {
            self.sent.fetch_add(1, Ordering::Release);
            if self.request.take() {
                self.dispatch();
            }
        }
    }

    #[test]
    fn no_item_is_left_while_the_worker_sleeps() {
        for producers in [1, 2] {
            let mut builder = loom::model::Builder::new();
            builder.preemption_bound = Some(3);
            builder.check(move || {
                let model = Arc::<Model>::default();
                let spawn = |model: Arc<Model>| loom::thread::spawn(move || model.push());
                let threads = Vec::from_iter((0..producers).map(|_| spawn(model.clone())));
                model.dispatch();
                threads.into_iter().for_each(|thread| thread.join().unwrap());
                assert_eq!(*model.received.lock().unwrap(), producers);
            });
        }
    }
}
