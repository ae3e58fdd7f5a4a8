package startup

import (
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"

	"go.uber.org/fx"
	"go.uber.org/fx/fxtest"
)

func TestAStepRunsOnlyWhileWhatItNeedsDoes(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 200 {
		var plan Plan
		var steps []Step
		running := map[string]bool{}
		for _, i := range random.Perm(12) {
			// Needs lie below what is given, so there is no circle.
			gives := DatastoreUp << random.IntN(8)
			step := Step{Name: strconv.Itoa(i), Needs: Condition(random.Uint32()) & (gives - 1), Gives: gives}
			steps = append(steps, step)
			become := func(state bool) func() {
				return func() {
					for _, other := range steps {
						if other.Gives&step.Needs != 0 && !running[other.Name] {
							t.Fatalf("%+v is without %+v", step, other)
						}
					}
					running[step.Name] = state
				}
			}
			Add(&plan, step).Append(fx.StartStopHook(become(true), become(false)))
		}
		lc := fxtest.NewLifecycle(t)
		if _, err := plan.Apply(lc); err != nil {
			t.Fatal(err)
		}
		if lc.RequireStart().RequireStop(); len(running) != len(steps) {
			t.Fatalf("%d of %d steps ran", len(running), len(steps))
		}
	}
}

func TestAPlainHookComesAfterEveryPartAndBeforeReadiness(t *testing.T) {
	var plan Plan
	Add(&plan, Step{Name: "a", Needs: Reporting})
	plan.Append(fx.Hook{})
	Add(&plan, Step{Name: "y"})
	Add(&plan, Step{Name: "z", Gives: Base})
	if names, err := plan.Apply(fxtest.NewLifecycle(t)); err != nil || !slices.Equal(names, []string{"z", "y", Undeclared, "a"}) {
		t.Errorf("got %v, %v", names, err)
	}
}

func TestACircleIsRefused(t *testing.T) {
	var plan Plan
	Add(&plan, Step{Name: "a", Needs: DatastoreUp, Gives: RouterReady})
	Add(&plan, Step{Name: "b", Needs: RouterReady, Gives: DatastoreUp})
	if _, err := plan.Apply(fxtest.NewLifecycle(t)); err == nil || !strings.Contains(err.Error(), "circle") {
		t.Errorf("got %v", err)
	}
}
