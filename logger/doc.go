// Package logger shows where the time of a training step goes.
//
// Every ddp.Model has a Recorder. It times the first ten steps and then one in a hundred, and offers the result
// as Stats, as lines on a zap logger if it was given one, and as files if Config.Dir or the environment variable
// LOCKSTEP_TRACE names a directory. Perfetto opens the traces among those files, and "lockstep report" turns
// all ranks' files into one page with advice.
//
// Package logger/debug serves the same over HTTP, and package logger/metrics gives it to Prometheus.
package logger
