//! Follows each NIC as it changes, disappears and comes back.

use std::io;
use std::time::{Duration, Instant};

use nix::net::if_::if_nametoindex;
use usnet_devices::takeover::{Health, Takeover};
use usnet_sys::Context;

use super::NicSetup;
use crate::ipc::Command;
use crate::supervisor::forwarder::ForwarderHandle;
use crate::supervisor::settings::ActiveSettings;

/// The delay between attempts to take a NIC over again doubles from the first value to the second.
/// Each attempt may reset the NIC, and causes netlink notifications that would trigger the next.
const MIN_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(16);

/// Checks each NIC. An error is logged, and is returned only if the forwarder has died.
pub(crate) fn check_all(
    forwarder: &mut ForwarderHandle,
    settings: &ActiveSettings,
    host_changed: bool,
) -> io::Result<()> {
    for index in 0..forwarder.nics.current.len() {
        let mut setup = NicSetup::new(forwarder, settings, index);
        let error = match check(&mut setup, host_changed) {
            Err(error) if !setup.forwarder.is_running() => return Err(error),
            result => result.err().map(|error| error.to_string()),
        };
        if let Some(new) = error.as_ref().filter(|_| error != setup.nic().error) {
            tracing::error!("{}: {new}", setup.name);
        }
        setup.nic().error = error;
    }
    Ok(())
}

fn check(setup: &mut NicSetup<'_>, host_changed: bool) -> io::Result<()> {
    let reread = host_changed || setup.nic().error.is_some();
    if reread && setup.takeover().is_ok() {
        check_health(setup)?;
    }
    if setup.takeover().is_ok() && !setup.takeover()?.poll_device()? {
        tracing::warn!("{}: the device has failed; resetting it", setup.name);
        setup.close_queues()?;
        setup.nic().clear_interfaces();
        reopen(setup, Ok(()))?;
    }
    let ifindex = if_nametoindex(setup.name.as_str()).ok();
    let Ok(takeover) = setup.takeover() else {
        return retake(setup, ifindex.is_some());
    };
    let name_is_reused = ifindex.is_some_and(|it| it != takeover.indexes()[0]);
    let (held_as, old_vlans) = (takeover.name().to_owned(), setup.nic().vlans.clone());
    let mut updated = add_new_queues(setup);
    if reread {
        updated = updated.and(setup.update_interfaces());
    }
    // The shield has rules for each VLAN.
    if setup.nic().vlans != old_vlans {
        setup.activate()?;
    }
    // The hooks protect the kernel, so they are checked even if an update has failed.
    setup.keep_hooks_first().and(updated)?;
    if name_is_reused {
        let why = format!(
            "it was renamed to {held_as}, and the new interface of this name is unshielded"
        );
        return Err(io::Error::other(why));
    }
    Ok(())
}

/// Closes a NIC that is gone, and repairs one whose TAP is broken.
fn check_health(setup: &mut NicSetup<'_>) -> io::Result<()> {
    let name = setup.name.clone();
    match setup.takeover()?.refresh()? {
        Health::Good => Ok(()),
        Health::Gone => {
            tracing::warn!("{name} is gone; it is taken again as soon as it is back");
            setup.close()
        }
        Health::TapIsBroken => {
            tracing::warn!("{name}: its TAP was deleted or taken down; setting it up again");
            setup.close_queues()?;
            setup.nic().clear_interfaces();
            let repaired = setup.takeover()?.repair();
            reopen(setup, repaired)
        }
    }
}

/// Takes over a NIC that we do not hold, if it exists and the backoff has passed.
fn retake(setup: &mut NicSetup<'_>, exists: bool) -> io::Result<()> {
    let nic = setup.nic();
    if !exists {
        nic.backoff = None;
        return Ok(());
    }
    if let (Some((since, delay)), Some(error)) = (nic.backoff, &nic.error)
        && since.elapsed() < delay
    {
        return Err(io::Error::other(error.clone()));
    }
    let guarded = Takeover::new(&nic.name).and_then(|takeover| {
        setup.nic().takeover = Some(takeover);
        // Guard it at once, since opening it is slow and can fail.
        setup.update_fallback()?;
        setup.takeover()?.apply_fallback()
    });
    reopen(setup, guarded)
}

/// Opens and activates the NIC if `prepared` is `Ok`. After an error, it gives the NIC up until the
/// next attempt, and says what state it is left in.
fn reopen(setup: &mut NicSetup<'_>, prepared: io::Result<()>) -> io::Result<()> {
    let last = setup.nic().backoff.take();
    let reopened = prepared.and_then(|()| {
        let log = setup.open()?;
        setup.activate()?;
        log.iter().for_each(|line| tracing::info!("{line}"));
        setup.forwarder.adopt_kernel_connections()
    });
    let Err(error) = reopened else { return Ok(()) };
    setup.close()?;
    let delay = last.map_or(MIN_BACKOFF, |(_, delay)| MAX_BACKOFF.min(2 * delay));
    setup.nic().backoff = Some((Instant::now(), delay));
    Err(error).context(match setup.nic().guarded_state() {
        Some(state) => format!("it stays {state}"),
        None => "the kernel has it, unshielded".into(),
    })
}

fn add_new_queues(setup: &mut NicSetup<'_>) -> io::Result<()> {
    if let Some((growth, fds)) = setup.takeover()?.add_queues()? {
        let nic = setup.index;
        (setup.forwarder).call(&Command::AddQueues { nic, growth }, fds)?;
        setup.activate()?;
        tracing::info!("{}: its new queues are open", setup.name);
    }
    Ok(())
}
