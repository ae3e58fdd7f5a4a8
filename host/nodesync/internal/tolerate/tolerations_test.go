package tolerate

import (
	"reflect"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func apply(pod *corev1.Pod, patch *podPatch) {
	if patch == nil {
		return
	}
	pod.Spec.Tolerations = patch.Spec.Tolerations
	if delete(pod.Annotations, secondsAnnotation); patch.Metadata.Annotations[secondsAnnotation] != nil {
		pod.Annotations[secondsAnnotation] = *patch.Metadata.Annotations[secondsAnnotation]
	}
}

func TestTheLimitIsLiftedAndPutBack(t *testing.T) {
	type list = []corev1.Toleration
	of := func(key string, seconds *int64) corev1.Toleration {
		return corev1.Toleration{Key: key, Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoExecute, TolerationSeconds: seconds}
	}
	const unreachable = corev1.TaintNodeUnreachable
	notReady := of(corev1.TaintNodeNotReady, new(int64(300)))
	usual := list{notReady, of(unreachable, new(int64(7)))}
	for name, c := range map[string]struct {
		edit                 func(*corev1.Pod)
		before, lifted, back list
	}{
		"the default": {nil, usual, list{notReady, of(unreachable, nil)}, usual},
		"a DaemonSet": {nil, list{of(unreachable, nil)}, list{of(unreachable, nil)}, list{of(unreachable, nil)}},
		"any taint":   {nil, list{of("", new(int64(9)))}, list{of("", nil)}, list{of("", new(int64(9)))}},
		"none":        {nil, nil, list{of(unreachable, nil)}, list{of(unreachable, new(int64(0)))}},
		"opted out":   {func(p *corev1.Pod) { p.Annotations[autonomyKey] = "false" }, usual, usual, usual},
		"finished":    {func(p *corev1.Pod) { p.Status.Phase = corev1.PodSucceeded }, usual, usual, usual},
		"CoreDNS":     {func(p *corev1.Pod) { p.Namespace, p.Labels = "kube-system", map[string]string{"k8s-app": "kube-dns"} }, usual, usual, usual},
	} {
		t.Run(name, func(t *testing.T) {
			pod := &corev1.Pod{Spec: corev1.PodSpec{Tolerations: c.before}}
			if pod.Annotations = map[string]string{}; c.edit != nil {
				c.edit(pod)
			}
			for _, autonomous := range []bool{true, false} {
				apply(pod, patchFor(pod, autonomous))
				if want := map[bool]list{true: c.lifted, false: c.back}[autonomous]; !reflect.DeepEqual(pod.Spec.Tolerations, want) {
					t.Errorf("with autonomy %v: got %v, want %v", autonomous, pod.Spec.Tolerations, want)
				}
				if again := patchFor(pod, autonomous); again != nil {
					t.Errorf("with autonomy %v: a second patch: %+v", autonomous, again)
				}
			}
		})
	}
}
