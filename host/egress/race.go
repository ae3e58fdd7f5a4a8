package egress

import (
	"context"
	"fmt"
	"time"
)

// A link is a connection that has been made.
type link struct {
	stream Stream // nil in a dry run
	route  Route
	// questions are what the chain was asked on the way, the last first.
	questions []candidate
}

type outcome struct {
	link
	failure *Failure
}

func (o outcome) after(questions ...candidate) outcome {
	if o.failure == nil {
		o.questions = append(o.questions, questions...)
	}
	return o
}

func failed(f *Failure) outcome { return outcome{failure: f} }

// race tries n candidates in order and returns the first that connects. The
// next one starts when one fails, and also when one is slow: a node that has
// just lost its network looks connected for some seconds more, while a dial
// over a long link deserves all the time there is.
func (a *attempt) race(ctx context.Context, n int, what string, try func(context.Context, int) outcome) outcome {
	if n == 1 {
		return try(ctx, 0)
	}
	if a.dry {
		return a.tryAll(ctx, n, what, try)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	done := make(chan outcome)
	slow := time.NewTimer(a.timing.stagger)
	defer slow.Stop()
	var worst *Failure
	started, running := 0, 0
	for {
		if started == 0 || started < n && a.mayDial(ctx) {
			go func(i int) { done <- try(ctx, i) }(started)
			started++
			running++
			slow.Reset(a.timing.stagger)
		}
		if running == 0 {
			return failed(summarize(worst, started, n, what))
		}
		select {
		case <-slow.C:
		case o := <-done:
			running--
			if o.failure == nil {
				go discard(done, running)
				return o
			}
			worst = worse(worst, o.failure)
		}
	}
}

// discard closes what the losers of a race may still connect.
func discard(done <-chan outcome, running int) {
	for range running {
		if o := <-done; o.stream != nil {
			_ = o.stream.Close()
		}
	}
}

// tryAll is race for a dry run: it goes on past the winner, to show the choice.
func (a *attempt) tryAll(ctx context.Context, n int, what string, try func(context.Context, int) outcome) outcome {
	var worst *Failure
	var winner *outcome
	tried := 0
	for ; tried < n && (tried == 0 || a.mayDial(ctx)); tried++ {
		if o := try(ctx, tried); o.failure != nil {
			worst = worse(worst, o.failure)
		} else if winner == nil {
			winner = &o
		}
	}
	if winner != nil {
		return *winner
	}
	return failed(summarize(worst, tried, n, what))
}

func worse(kept, next *Failure) *Failure {
	if kept == nil || next.severity() > kept.severity() {
		return next
	}
	return kept
}

func summarize(worst *Failure, tried, n int, what string) *Failure {
	sum := *worst
	sum.Cause += fmt.Sprintf(" (tried %d of %d %s)", tried, n, what)
	return &sum
}
