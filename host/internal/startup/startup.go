// Package startup orders the start and the stop of a process by what each part
// says that it needs, so that the order of modules and constructors has no effect.
package startup

import (
	"cmp"
	"fmt"
	"slices"

	"go.uber.org/fx"
)

// A Step starts after every step that gives what it needs, and stops before them.
type Step struct {
	Name         string
	Needs, Gives Condition
}

// Add returns the lifecycle to which the step's hooks are appended.
// In an application that has no Plan, that is lc itself.
func Add(lc fx.Lifecycle, step Step) fx.Lifecycle {
	plan, ok := lc.(*Plan)
	if !ok {
		return lc
	}
	if step.Gives&Base == 0 {
		step.Needs |= Base
	}
	if step.Needs&(AllStarted|Reporting) == 0 {
		step.Gives |= AllStarted
	}
	e := &entry{Step: step}
	plan.steps = append(plan.steps, e)
	return e
}

type entry struct {
	Step
	hooks []fx.Hook
}

func (e *entry) Append(hook fx.Hook) { e.hooks = append(e.hooks, hook) }

// A Plan takes the place of an application's fx.Lifecycle, and collects its steps.
type Plan struct{ steps []*entry }

// Undeclared names the step of a hook that was appended without Add.
const Undeclared = "undeclared"

// Append takes a hook of a program that embeds Postern. It starts once Postern's own parts run.
func (p *Plan) Append(hook fx.Hook) {
	Add(p, Step{Name: Undeclared, Needs: AllStarted, Gives: Reporting}).Append(hook)
}

// Apply appends every hook to lc, and returns the steps' names in that order.
// Steps that need nothing of each other go by name.
func (p *Plan) Apply(lc fx.Lifecycle) (names []string, err error) {
	waiting := slices.Clone(p.steps)
	slices.SortStableFunc(waiting, func(a, b *entry) int { return cmp.Compare(a.Name, b.Name) })
	for len(waiting) > 0 {
		var missing Condition
		for _, e := range waiting {
			missing |= e.Gives
		}
		next := slices.IndexFunc(waiting, func(e *entry) bool { return e.Needs&missing == 0 })
		if next < 0 {
			return nil, fmt.Errorf("the start-up steps need each other in a circle, which holds up %s", waiting[0].Name)
		}
		for _, hook := range waiting[next].hooks {
			lc.Append(hook)
		}
		names, waiting = append(names, waiting[next].Name), slices.Delete(waiting, next, next+1)
	}
	return names, nil
}
