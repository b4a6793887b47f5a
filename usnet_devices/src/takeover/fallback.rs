//! What the hooks do while no switch is running: the `--on-crash` setting.

use std::io;

use usnet_sys::Context;

use super::programs::{HookAction, RuleSet, Shield};

/// What stands between the wire and the kernel while no switch does.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Fallback {
    /// Nothing: the kernel gets every frame.
    #[default]
    Open,
    /// Hooks that drop every frame.
    Closed,
    /// The shield, with these rules.
    Shield(Vec<RuleSet>),
}

/// A [`Fallback`] with the BPF maps that it needs.
#[derive(Default)]
pub(super) struct LoadedFallback {
    fallback: Fallback,
    shield: Option<Shield>,
}

impl LoadedFallback {
    /// Changes the fallback. If it is the same, the shield keeps the flows that it has learned.
    pub(super) fn set(&mut self, fallback: Fallback) -> io::Result<()> {
        if fallback != self.fallback {
            self.shield = match &fallback {
                Fallback::Shield(rules) => Some(Shield::new(rules).context("loading the shield")?),
                _ => None,
            };
            self.fallback = fallback;
        }
        Ok(())
    }

    pub(super) fn is_open(&self) -> bool {
        self.fallback == Fallback::Open
    }

    pub(super) fn is_shield(&self) -> bool {
        self.shield.is_some()
    }

    /// The action that keeps the wire from the kernel: the shield, or else dropping everything.
    pub(super) fn guard(&self) -> HookAction<'_> {
        (self.shield.as_ref()).map_or(HookAction::DropAll, HookAction::Shield)
    }
}
