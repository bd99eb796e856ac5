// On a phone, a page's contents open over it. The theme leaves them there after a choice.
document.addEventListener("click", (event) => {
  event.target.closest("#pst-secondary-sidebar-modal a")?.closest("dialog").close();
});
