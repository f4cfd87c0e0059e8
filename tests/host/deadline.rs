//! The deadline that every test has.

use crate::support::{ms, with_deadline};

#[test]
#[should_panic(expected = "the test hangs")]
fn a_hang_fails_its_test_and_leaves_the_process_running() {
    with_deadline(ms(10), || {
        loop {
            std::thread::park()
        }
    });
}
