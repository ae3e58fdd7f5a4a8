//go:build linux

package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/postern-project/postern/integration/traffic"
)

// A measure takes one sample of one tunnel.
type measure func(route traffic.Route, span time.Duration) (float64, error)

// throughput is in MB/s over all streams, from before they connect.
func throughput(op traffic.Op, streams int) measure {
	return func(route traffic.Route, span time.Duration) (float64, error) {
		var total atomic.Int64
		var all errgroup.Group
		end := time.Now().Add(span)
		for range streams {
			all.Go(func() error {
				c, err := route.Open(op)
				if err != nil {
					return err
				}
				defer c.Close()
				_ = c.SetDeadline(end)
				if op == traffic.Source {
					total.Add(traffic.Drain(c))
				} else {
					total.Add(traffic.Flood(c))
				}
				if early := time.Until(end); early > 0 {
					return fmt.Errorf("a stream ended %v early", early)
				}
				return nil
			})
		}
		err := all.Wait()
		return float64(total.Load()) / 1e6 / span.Seconds(), err
	}
}

// timed repeats step for span, and returns a quantile of its times in microseconds.
func timed(span, pause time.Duration, q float64, step func() error) (float64, error) {
	var times []float64
	for end := time.Now().Add(span); len(times) == 0 || time.Now().Before(end); time.Sleep(pause) {
		began := time.Now()
		if err := step(); err != nil {
			return 0, err
		}
		times = append(times, float64(time.Since(began))/float64(time.Microsecond))
	}
	return quantile(times, q), nil
}

func quantile(values []float64, q float64) float64 {
	return slices.Sorted(slices.Values(values))[int(q*float64(len(values)-1))]
}

func connectToFirstByte(route traffic.Route, span time.Duration) (float64, error) {
	return timed(span/2, 0, 0.5, route.Try)
}

// connectRate is how many connections a second 16 clients get a first byte on.
func connectRate(route traffic.Route, span time.Duration) (float64, error) {
	var done atomic.Int64
	var all errgroup.Group
	began := time.Now()
	for range 16 {
		all.Go(func() (err error) {
			for ; err == nil && time.Since(began) < span/2; done.Add(1) {
				err = route.Try()
			}
			return err
		})
	}
	err := all.Wait()
	return float64(done.Load()) / time.Since(began).Seconds(), err
}

// farDownload has a fixed length, since the share that TCP's slow start takes depends on it.
func farDownload(route traffic.Route, _ time.Duration) (float64, error) {
	return throughput(traffic.Source, 1)(route, 4*time.Second)
}

func pings(route traffic.Route, span, pause time.Duration, q float64) (float64, error) {
	c, err := route.Open(traffic.Echo)
	if err != nil {
		return 0, err
	}
	defer c.Close()
	message := make([]byte, 64)
	return timed(span, pause, q, func() error { return traffic.Ping(c, message) })
}

func roundTrip(route traffic.Route, span time.Duration) (float64, error) {
	return pings(route, span/2, 0, 0.5)
}

// loadedRoundTrip is the p99 beside four downloads, which are paced so that every tunnel carries the same load.
func loadedRoundTrip(route traffic.Route, span time.Duration) (float64, error) {
	settle := span / 2
	var downloads errgroup.Group
	for range 4 {
		downloads.Go(func() error { return pacedDownload(route, settle+span) })
	}
	time.Sleep(settle)
	p99, err := pings(route, span, 2*time.Millisecond, 0.99)
	return p99, errors.Join(err, downloads.Wait())
}

// pacedDownload reads at 20 MB/s.
func pacedDownload(route traffic.Route, span time.Duration) error {
	c, err := route.Open(traffic.Source)
	if err != nil {
		return err
	}
	defer c.Close()
	_ = c.SetDeadline(time.Now().Add(span))
	buf := make([]byte, 100_000)
	for tick := time.Tick(5 * time.Millisecond); err == nil; <-tick {
		_, err = io.ReadFull(c, buf)
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return nil
	}
	return err
}
