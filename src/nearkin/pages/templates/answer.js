// Every figure is in the page already, so this only chooses which to show.
// Without a script, the page shows all its sheets and no controls.
for (const page of document.querySelectorAll(".nearkin:not(.ready)")) {
  page.classList.add("ready");
  for (const control of page.querySelectorAll(".chooser, input")) control.hidden = false;

  const chooser = page.querySelector(".chooser select");
  const showSheet = () => {
    page.querySelectorAll(".sheet").forEach((sheet, at) => { sheet.hidden = at !== chooser.selectedIndex; });
  };
  if (chooser) {
    chooser.addEventListener("change", showSheet);
    showSheet();
  }

  for (const form of page.querySelectorAll(".what-if")) {
    const steps = form.querySelectorAll(".step");
    form.addEventListener("submit", (event) => event.preventDefault());
    form.addEventListener("input", (event) => {
      const chosen = steps[Number(event.target.value)];
      for (const step of steps) step.classList.toggle("chosen", step === chosen);
      form.querySelector("output").textContent = chosen.dataset.sentence;
      if (event.target.type === "range") event.target.setAttribute("aria-valuetext", chosen.dataset.sentence);
    });
  }
}
