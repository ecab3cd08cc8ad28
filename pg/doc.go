// Package pg is the process-group layer: a Group of ranks that exchange Buffers through a Backend.
//
// Programs get their Group from package launch, and tests from package pgtest.
//
// A collective is a call that all ranks of a group make, in the same order and with the same type, count,
// reduction and root. Each has a blocking method on Group and an Op for [Group.Start] and [Group.Do].
// Sends and receives involve two ranks only and stand outside that order.
//
// No call waits for ever: it ends at the group's timeout or with its context. A call that is refused as
// [ErrInvalid] or [ErrUnsupported] touches no buffer, and the group carries on if every rank's call was refused.
// Any other failure aborts the group on every rank and leaves the contents of the call's outputs undefined.
package pg
