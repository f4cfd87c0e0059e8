//! What both services agree on. In a real system this is a crate of its own.

use serde::{Deserialize, Serialize};
use sidework::Event;

/// In C#: `record OrderPaid(long OrderId, string Email)`, in the namespace and the assembly
/// `Shop.Contracts`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct OrderPaid {
    pub(crate) order_id: u64,
    pub(crate) email: String,
}

impl Event for OrderPaid {
    const NAME: &'static str = "order.paid";
}

pub(crate) const ORDER_PAID: &str = "Shop.Contracts.OrderPaid, Shop.Contracts";
